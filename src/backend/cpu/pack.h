// Copies blocks of any type and strides into the fp32 layouts that the micro-kernel reads.
#pragma once

#include "backend/cpu/microkernel.h"
#include "core/operand.h"

namespace ridgeline::cpu {

// Rows with fewer columns are not worth a loop each.
inline constexpr int kShortRow = 8;

struct Block {
  BatchIndex batch;
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

// Converts a block to fp32, at packed[row * packed_stride + column].
void pack_rows(const Matrix& matrix, const Block& block, float* packed, int64_t packed_stride);
void pack_rows(const Operand& operand, const Block& block, float* packed, int64_t packed_stride);

// An operand with a scale for each row, or with none.
inline Operand row_scaled(const Matrix& values, const Matrix& scales) {
  return {.values = values, .scales = scales, .block_columns = kWholeAxis};
}

// The reverse of pack_rows: rounds fp32 values into a block of the matrix.
void store_rows(const Matrix& matrix, const Block& block, const float* values, int64_t stride);
inline void store_row(const Matrix& matrix, const Block& row, const float* values) {
  store_rows(matrix, row, values, 0);
}

// Prefetches a block of plain, contiguous rows into L2. Does nothing for any other block.
void prefetch(const Matrix& matrix, const Block& block);

bool all_finite(const float* values, int64_t count);

// Packs at most kernel.columns rows as [column][row], padded with zeros to that width.
void pack_panel(const Operand& operand, const Block& panel, const Microkernel& kernel, float* packed);

}  // namespace ridgeline::cpu
