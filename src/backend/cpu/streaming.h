// Products of a few rows, which read the weights once, where they lie, and never pack them.
#pragma once

#include "backend/cpu/microkernel.h"
#include "backend/cpu/pack.h"

namespace ridgeline::cpu {

// Each row widens the weights anew, so more rows are better off packing them.
inline constexpr int kMostStreamedRows = 4;
inline constexpr int kMostStreamedDepth = 1 << 14;

bool can_stream(const Operand& weight, int64_t k);

// The floats that an input of `depth` values takes.
int streamed_depth(int depth);

// Adds to sums[i * stride + j] the product of input i with row j of the block of weights, which starts at a
// multiple of kMostStreamedDepth. The inputs are streamed_depth apart, and are reordered.
void stream(const Operand& weight, const Block& block, float* inputs, int input_rows,
            const Microkernel& kernel, float* sums, int64_t stride);

}  // namespace ridgeline::cpu
