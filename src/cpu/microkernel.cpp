// Built once for each instruction set, with RIDGELINE_ISA naming it. It calls no inline function from a
// header: the linker might keep this file's copy of one for a CPU that cannot run it.
#include "cpu/microkernel.h"

#define RIDGELINE_QUOTE(text) #text
#define RIDGELINE_NAME(isa) RIDGELINE_QUOTE(isa)

namespace ridgeline::cpu::RIDGELINE_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kMaxRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kMaxRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kMaxRows = 12;
#else
constexpr int kLanes = 4;
constexpr int kMaxRows = 4;
#endif

// Two vectors a row: with a broadcast and b's two, the sums then just fill the registers.
constexpr int kVectors = 2;
constexpr int kColumns = kVectors * kLanes;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float)), may_alias));

template <int kRows>
void multiply(int rows, int depth, const float* a, int64_t a_stride, const float* b, float* c,
              int64_t c_stride) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply<kRows - 1>(rows, depth, a, a_stride, b, c, c_stride);
  }
  Vector sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        reinterpret_cast<const Vector*>(c + i / kVectors * c_stride)[i % kVectors];
  }
#pragma GCC unroll 4
  for (int p = 0; p < depth; ++p, b += kColumns) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] +=
          a[i / kVectors * a_stride + p] * reinterpret_cast<const Vector*>(b)[i % kVectors];
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    reinterpret_cast<Vector*>(c + i / kVectors * c_stride)[i % kVectors] = sums[i / kVectors][i % kVectors];
  }
}

}  // namespace

constinit const Microkernel kMicrokernel{RIDGELINE_NAME(RIDGELINE_ISA), kMaxRows, kColumns,
                                         multiply<kMaxRows>};

}  // namespace ridgeline::cpu::RIDGELINE_ISA
