// The inner loops of the CPU back end, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::cpu {

inline constexpr int kWidestPanel = 32;
inline constexpr int kDottedRows = 4;
inline constexpr int kLongestDotStep = 128;
inline constexpr int kFinestDotBlock = 16;

// In fp32, for i < rows <= max_rows, j < columns <= the micro-kernel's, and p < depth:
//
//   c[i * c_stride + j] += sum over p of a[i * a_stride + p] * b[p * b_stride + j]
//
// The rows of b and c must have room for `columns` rounded up to whole vectors. Nothing needs to be aligned.
// Each element is one chain of multiply-adds in order of p, so its bits do not depend on `rows`, on its place
// in the tile, or on how K is cut into calls.
struct MicroGemm {
  int rows;
  int columns;
  int depth;
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  bool starts = false;  // The sums start from zero, whatever c holds.
};

// For r < kDottedRows: sums[r] += sum over p < depth of input[p] * row r's value p * its scale.
// Rows are as they are stored, and `depth` is a whole number of steps. A step is one vector of a row's bytes.
struct MicroDots {
  Dtype dtype;
  int depth;
  const float* input;  // As `arrange` leaves it.
  const std::byte* rows[kDottedRows];
  // Only for FP8 and FP4. Value p has scale p >> block_shift, and a block is at least kFinestDotBlock long.
  // A vector's worth of floats after the last must be readable.
  const float* scales[kDottedRows];
  int block_shift;
  float* sums;
};

struct Microkernel {
  const char* name;
  int lanes;  // The floats in a vector.
  int max_rows;
  int columns;

  void (*multiply)(const MicroGemm& product);
  // panel[p * columns + j] = rows[j * stride + p], for j < columns and p < depth.
  void (*transpose)(const float* rows, int64_t stride, int depth, float* panel);

  void (*dot)(const MicroDots& dots);
  // Puts each step of an input in the order in which `dot` widens a row of that type.
  void (*arrange)(Dtype dtype, float* input, int depth);

  // For a softmax, on whole vectors of scores. `largest` passes over NaN. `exponentiate` turns each into
  // exp(score - pivot), where none is above the pivot, and returns their sum. Scores of -inf at the end
  // change no bit of either.
  float (*largest)(const float* scores, int count);
  float (*exponentiate)(float* scores, int count, float pivot);

  // For a depthwise convolution, on rows of kWidestPanel floats:
  // sums[i] += inputs[i * step + t * dilation] * weights[t], for i < pixels and, in order, t < taps.
  void (*slide)(int pixels, int taps, const float* inputs, int64_t step, int64_t dilation,
                const float* weights, float* sums);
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
