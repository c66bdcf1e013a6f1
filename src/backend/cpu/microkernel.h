// The contracts of the CPU back end's micro-kernels: its inner loops, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::cpu {

inline constexpr int kMaxPanelWidth = 32;
inline constexpr int kDotRows = 4;
inline constexpr int kMaxDotStep = 128;
inline constexpr int kMinScaleBlock = 16;

// Computes in fp32, for i < rows <= max_rows, j < columns <= the micro-kernel's columns, and p < k:
//
//   c[i * c_stride + j] += sum over p of a[i * a_stride + p] * b[p * b_stride + j]
//
// The rows of b and c must have room for `columns` rounded up to whole vectors. Nothing needs to be aligned.
// Each element is one chain of multiply-adds in order of p, so its bits do not depend on `rows`, on its place
// in the tile, or on how K is cut into calls.
struct MicroGemm {
  int rows;
  int columns;
  int k;
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  bool zero_init = false;  // If set, the accumulators start from zero, whatever c holds.
};

// Computes, for r < kDotRows: acc[r] += sum over p < k of input[p] * row r's value p * its scale.
// The rows are read in their stored type, and `k` is a whole number of steps. A step is one vector of a row's
// bytes.
struct MicroDots {
  Dtype dtype;
  int k;
  const float* input;  // In the order that `reorder_input` gives it.
  const std::byte* rows[kDotRows];
  // Only quantised values have scales. Value p has scale p >> block_shift, and a scale block has at least
  // kMinScaleBlock values. A vector's worth of floats after the last scale must be readable.
  const float* scales[kDotRows];
  int block_shift;
  float* acc;
  // Only integers have these, laid out as the scales are. Each is subtracted from its block's upcast codes.
  const float* zeros[kDotRows];
};

struct Microkernel {
  const char* name;
  int lanes;  // The floats in a vector.
  int max_rows;
  int columns;

  void (*multiply)(const MicroGemm& gemm);
  // panel[p * columns + j] = rows[j * stride + p], for j < columns and p < k.
  void (*transpose)(const float* rows, int64_t stride, int k, float* panel);

  void (*dot)(const MicroDots& dots);
  // Puts each step of an input in the order in which `dot` upcasts a row of that type.
  void (*reorder_input)(Dtype dtype, float* input, int k);

  // These two serve a softmax, on whole vectors of scores. `max_score` ignores NaN. `exponentiate` turns each
  // score into exp(score - row_max), where none is above row_max, and returns their sum. Trailing scores of
  // -inf change no bit of either result.
  float (*max_score)(const float* scores, int count);
  float (*exponentiate)(float* scores, int count, float row_max);

  // Applies one row of a depthwise filter to pixels of kMaxPanelWidth floats each:
  // acc[i] += inputs[i * step + t * dilation] * weights[t], for i < pixels and, in order, t < filter_size.
  void (*depthwise_row)(int pixels, int filter_size, const float* inputs, int64_t step, int64_t dilation,
                        const float* weights, float* acc);
};

// One namespace for each instruction set, so that the linker cannot mix their code. On AArch64 the baseline
// is NEON.
namespace baseline {
extern const Microkernel kMicrokernel;
}
namespace avx2 {
extern const Microkernel kMicrokernel;
}
namespace avx512 {
extern const Microkernel kMicrokernel;
}

}  // namespace ridgeline::cpu
