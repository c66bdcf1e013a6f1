// Epilogue::apply, a step at a time over part of a row, so that the loops vectorise.
#pragma once

#include "backend/cpu/pack.h"
#include "core/epilogue.h"

namespace ridgeline::cpu {

inline constexpr int kMostFinishedColumns = 512;

void add_scaled(const Matrix& addend, float scale, const Block& row, float* values);

// Turns sums into results, and stores them. Only a gated activation reads `up`.
void finish_row(const Epilogue& epilogue, const Matrix& out, const Block& row, float* values,
                float* up = nullptr);

}  // namespace ridgeline::cpu
