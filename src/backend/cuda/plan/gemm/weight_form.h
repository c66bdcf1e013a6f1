// Which products a swapped tile can run, and how tiles find B and its scales.
#pragma once

#include "backend/cuda/plan/gemm/tiles.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// kNone unless B can be read where it lies. A may still need repacking.
WeightForm weight_form(const GemmProblem& problem);

// The largest power of two, up to kLongestScaleRun, such that each aligned run of so many rows has one scale.
uint8_t scale_run(const Operand& b, const Operand& b_up);

// Of one scale. An int32 holds four.
constexpr int scale_bytes(Dtype dtype) { return dtype == Dtype::kInt32 ? 1 : size_of(dtype); }

// The most aligned 4-byte words that a row's scales for one stage can touch.
uint8_t scale_words(const Operand& b, int64_t k, WeightForm form);

}  // namespace ridgeline
