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

using Integers = int __attribute__((vector_size(sizeof(Vector))));

float largest(const float* scores, int count) {
  Vector most = Vector{} - __builtin_inff();
  for (int i = 0; i < count; i += kLanes) {
    const Vector some = *reinterpret_cast<const Vector*>(scores + i);
    most = some > most ? some : most;
  }
  float found = most[0];
  for (int lane = 1; lane < kLanes; ++lane) found = most[lane] > found ? most[lane] : found;
  return found;
}

// To about an ulp, for x <= 0. What would be subnormal is 0.
Vector exponential(Vector x) {
  constexpr float kRounder =
      0x1.8p23F + 127;  // Adding it leaves a whole number's biased exponent in the low bits.
  constexpr float kLn2High = 0.693359375F;  // So short that its multiples are exact.
  constexpr float kLn2Low = -2.12194440e-4F;
  const Vector rounded = x * 1.44269504F + kRounder;
  const Vector power = rounded - kRounder;
  const Vector rest = x - power * kLn2High - power * kLn2Low;
  constexpr float kInverseFactorials[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Vector series = Vector{} + 1.0F / 5040;
  for (const float term : kInverseFactorials) series = series * rest + term;
  const auto two_to_the_power = __builtin_bit_cast(Vector, __builtin_bit_cast(Integers, rounded) << 23);
  return x < -87 ? Vector{} : series * two_to_the_power;
}

float exponentiate(float* scores, int count, float pivot) {
  Vector sums{};
  for (int i = 0; i < count; i += kLanes) {
    Vector& some = *reinterpret_cast<Vector*>(scores + i);
    some = exponential(some - pivot);
    sums += some;
  }
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

void slide(int pixels, int taps, const float* inputs, int64_t step, int64_t dilation, const float* weights,
           float* sums) {
  constexpr int64_t kPerRow = kWidestPanel / kLanes;
  for (int pixel = 0; pixel < pixels; ++pixel, inputs += step * kWidestPanel, sums += kWidestPanel) {
    Vector row[kPerRow];
    for (int i = 0; i < kPerRow; ++i) row[i] = reinterpret_cast<const Vector*>(sums)[i];
    for (int tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < kPerRow; ++i)
        row[i] += reinterpret_cast<const Vector*>(inputs)[tap * dilation * kPerRow + i] *
                  reinterpret_cast<const Vector*>(weights)[tap * kPerRow + i];
    }
    for (int i = 0; i < kPerRow; ++i) reinterpret_cast<Vector*>(sums)[i] = row[i];
  }
}

}  // namespace

constinit const Microkernel kMicrokernel{
    RIDGELINE_NAME(RIDGELINE_ISA), kMaxRows, kColumns, multiply<kMaxRows>, largest, exponentiate, slide};

}  // namespace ridgeline::cpu::RIDGELINE_ISA
