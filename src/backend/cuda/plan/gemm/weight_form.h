// Which quantised weights a swapped tile can read, and how tiles find B's scales.
#pragma once

#include "backend/cuda/plan/gemm/tile.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// Returns kNone unless B can be read in place. A may still need repacking.
WeightForm weight_form(const GemmProblem& problem);

// Whether TMA can read B's quantised values in place, along K.
bool has_k_major_weights(const GemmProblem& problem);

// Whether A is FP8 whose scales a swapped tile's producer can copy.
bool suits_fp8_input(const GemmProblem& problem);

// The largest power of two, up to kMaxRowsPerScale, such that each aligned range of so many rows has one
// scale.
uint8_t rows_per_scale(const Operand& b, const Operand& b_up);

// The size of one scale. An int32 holds four.
constexpr int scale_bytes(Dtype dtype) { return dtype == Dtype::kInt32 ? 1 : size_of(dtype); }

// The most aligned 4-byte words that a row's scales for one stage can touch.
uint8_t scale_words(const Operand& b, int64_t k, WeightForm form);

}  // namespace ridgeline
