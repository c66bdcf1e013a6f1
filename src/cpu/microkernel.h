// The inner loops of the CPU back end, compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace ridgeline::cpu {

inline constexpr int kWidestPanel = 32;

// multiply(rows, depth, a, a_stride, b, c, c_stride) does, in fp32,
//
//   c[i * c_stride + j] += sum over p of a[i * a_stride + p] * b[p * columns + j]
//
// for i < rows <= max_rows, j < columns and p < depth. `b` is a packed panel, padded to `columns`, and c must
// have room for all of those columns. Nothing needs to be aligned. Each element is one chain of multiply-adds
// in order of p, so its bits do not depend on `rows`, on its place in the tile, or on how K is cut into
// calls.
struct Microkernel {
  const char* name;
  int max_rows;
  int columns;
  void (*multiply)(int rows, int depth, const float* a, int64_t a_stride, const float* b, float* c,
                   int64_t c_stride);

  // For a softmax, on a multiple of `columns` scores. `largest` passes over NaN. `exponentiate` turns each
  // into exp(score - pivot), where none is above the pivot, and returns their sum. Scores of -inf at the end
  // change no bit of either.
  float (*largest)(const float* scores, int count);
  float (*exponentiate)(float* scores, int count, float pivot);

  // For a depthwise convolution, on rows of kWidestPanel floats:
  // sums[i] += inputs[i * step + t * dilation] * weights[t], for i < pixels and, in order, t < taps.
  void (*slide)(int pixels, int taps, const float* inputs, int64_t step, int64_t dilation,
                const float* weights, float* sums);
};

// One namespace for each instruction set, so that the linker cannot mix their code.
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
