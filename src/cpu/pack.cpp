#include "cpu/pack.h"

#include <algorithm>

namespace ridgeline::cpu {
namespace {

template <Dtype kDtype>
void widen_run_of(const std::byte* source, int64_t stride, int count, float* destination) {
  const auto widen_with = [&](auto step) {
    for (int i = 0; i < count; ++i)
      destination[i] = widen(load_bits(source + i * step * size_of(kDtype), kDtype), kDtype);
  };
  // With the step a constant, the compiler vectorises the loop.
  if (stride == 1) return widen_with(std::integral_constant<int64_t, 1>());
  widen_with(stride);
}

void widen_run(const std::byte* source, Dtype dtype, int64_t stride, int count, float* destination) {
  visit_dtype(dtype, [&](auto type) { widen_run_of<type.kValue>(source, stride, count, destination); });
}

// Reads along the source's rows, four at a time, and interleaves them, which compiles to vector shuffles.
void pack_transposing(const Matrix& matrix, const Block& panel, int width, float* packed) {
  constexpr int kRows = 4;
  constexpr int kColumns = 128;
  for (int row = 0; row < panel.rows; row += kRows) {
    for (int column = 0; column < panel.columns; column += kColumns) {
      const int rows = std::min(kRows, panel.rows - row);
      const int columns = std::min(kColumns, panel.columns - column);
      float runs[kRows][kColumns];
      pack_rows(matrix, {panel.batch, panel.first_row + row, panel.first_column + column, rows, columns},
                runs[0], kColumns);
      for (int i = rows; i < kRows; ++i) std::fill_n(runs[i], columns, 0.0F);
      float interleaved[kColumns][kRows];
      for (int j = 0; j < columns; ++j) {
        for (int i = 0; i < kRows; ++i) interleaved[j][i] = runs[i][j];
      }
      for (int j = 0; j < columns; ++j)
        std::copy_n(interleaved[j], kRows, packed + int64_t{column + j} * width + row);
    }
  }
}

}  // namespace

void pack_rows(const Matrix& matrix, const Block& block, float* packed, int64_t packed_stride) {
  for (int row = 0; row < block.rows; ++row) {
    widen_run(matrix.address(block.batch, block.first_row + row, block.first_column), matrix.dtype,
              matrix.column_stride, block.columns, packed + row * packed_stride);
  }
}

void pack_panels(const Matrix& matrix, const Block& block, int width, float* packed) {
  const int64_t panel_size = int64_t{width} * block.columns;
  for (int row = 0; row < block.rows; row += width, packed += panel_size) {
    const Block panel{block.batch, block.first_row + row, block.first_column,
                      std::min(width, block.rows - row), block.columns};
    if (panel.rows < width) std::fill_n(packed, panel_size, 0.0F);
    if (matrix.row_stride == 1) {
      pack_rows(matrix.transposed(),
                {panel.batch, panel.first_column, panel.first_row, panel.columns, panel.rows}, packed, width);
    } else {
      pack_transposing(matrix, panel, width, packed);
    }
  }
}

}  // namespace ridgeline::cpu
