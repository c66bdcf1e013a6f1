// Copies blocks of any type and strides into the fp32 layouts that the micro-kernel reads.
#pragma once

#include "core/matrix.h"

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

// Panels of `width` rows, one after another, each as [column][row]. The last is padded with zeros.
void pack_panels(const Matrix& matrix, const Block& block, int width, float* packed);

}  // namespace ridgeline::cpu
