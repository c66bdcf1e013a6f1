// Copies blocks of any type and strides into the fp32 layouts that the micro-kernel reads.
#pragma once

#include "core/operand.h"

namespace ridgeline::cpu {

struct Block {
  BatchIndex batch;
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

// packed[row * packed_stride + column]
void pack_rows(const Matrix& matrix, const Block& block, float* packed, int64_t packed_stride);
void pack_rows(const Operand& operand, const Block& block, float* packed, int64_t packed_stride);

// The reverse, for a block of one row.
void store_row(const Matrix& matrix, const Block& row, const float* values);

// Panels of `width` rows, one after another, each as [column][row]. The last is padded with zeros.
void pack_panels(const Operand& operand, const Block& block, int width, float* packed);

}  // namespace ridgeline::cpu
