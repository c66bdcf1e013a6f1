// GEMMs of a few rows (GEMV), which read the weights once, in place, and never pack them.
#pragma once

#include "backend/cpu/microkernel.h"
#include "backend/cpu/pack.h"

namespace ridgeline::cpu {

// Each input row upcasts the weights anew, so with more rows than this it is faster to pack them.
inline constexpr int kMaxStreamedRows = 4;
inline constexpr int kMaxStreamedK = 1 << 14;

bool can_stream(const Operand& weight, int64_t k);

// The floats that an input of `k` values occupies, with its padding.
int padded_k(int k);

// Adds to acc[i * stride + j] the dot product of input i with row j of the block of weights, whose first
// column is a multiple of kMaxStreamedK. The inputs are padded_k floats apart, and are reordered in place.
void stream(const Operand& weight, const Block& block, float* inputs, int input_rows,
            const Microkernel& kernel, float* acc, int64_t stride);

}  // namespace ridgeline::cpu
