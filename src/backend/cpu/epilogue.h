// The CPU's GEMM epilogue. It equals Epilogue::apply, but takes each step over part of a row, so that the
// loops vectorise.
#pragma once

#include "backend/cpu/pack.h"
#include "core/epilogue.h"

namespace ridgeline::cpu {

inline constexpr int kMaxEpilogueColumns = 512;

void add_scaled(const Matrix& addend, float scale, const Block& row, float* values);

// Turns a row's accumulators, `values`, into results and stores them. Only a gated activation reads `up`.
void apply_epilogue(const Epilogue& epilogue, const Matrix& out, const Block& row, float* values,
                    float* up = nullptr);

}  // namespace ridgeline::cpu
