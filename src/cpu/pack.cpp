#include "cpu/pack.h"

#include <algorithm>
#include <array>

namespace ridgeline::cpu {
namespace {

template <Dtype kDtype>
void pack_rows_of(const Matrix& matrix, const Block& block, float* __restrict packed, int64_t packed_stride) {
  const std::byte* first = matrix.address(block.batch, block.first_row, block.first_column);
  const auto widen_with = [&, columns = block.columns, pitch = matrix.row_stride](auto step) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int i = 0; i < columns; ++i)
        packed[row * packed_stride + i] =
            widen(load_bits(first + (row * pitch + i * step) * size_of(kDtype), kDtype), kDtype);
    }
  };
  // With the step a constant, the compiler vectorises the loop.
  if (matrix.column_stride == 1) return widen_with(std::integral_constant<int64_t, 1>());
  widen_with(matrix.column_stride);
}

template <Dtype kDtype>
void store_rows_as(const Matrix& matrix, const Block& block, const float* __restrict values, int64_t stride) {
  std::byte* first = matrix.address(block.batch, block.first_row, block.first_column);
  const auto store_with = [&, rows = block.rows, columns = block.columns,
                           pitch = matrix.row_stride](auto step) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int i = 0; i < columns; ++i)
        store_bits(first + (row * pitch + i * step) * size_of(kDtype), kDtype,
                   round_to(values[row * stride + i], kDtype));
    }
  };
  if (matrix.column_stride == 1) return store_with(std::integral_constant<int64_t, 1>());
  store_with(matrix.column_stride);
}

const std::array<float, 256>& code_values(Dtype dtype) {
  return *visit_narrow<const std::array<float, 256>*>(dtype, [](auto format) {
    static const auto table = [] {
      std::array<float, 256> values{};
      for (uint32_t code = 0; code < 2U << decltype(format)::kSignShift; ++code)
        values[code] = decltype(format)::widen(code);
      return values;
    }();
    return &table;
  });
}

void widen_stored_row(const Operand& operand, const Block& row, float* destination) {
  const std::array<float, 256>& table = code_values(operand.values.dtype);
  const Slot start = operand.value_slot(row.batch, row.first_row, 0);
  const auto byte = [&, stride = operand.values.column_stride](int64_t index) {
    return read_at<uint8_t>(start.address + index * stride);
  };
  if (operand.values.dtype != Dtype::kFloat4Pair) {
    for (int i = 0; i < row.columns; ++i) destination[i] = table[byte(row.first_column + i)];
  } else if (operand.packs_rows) {
    for (int i = 0; i < row.columns; ++i)
      destination[i] = table[(byte(row.first_column + i) >> start.shift) & 15];
  } else {
    for (int i = 0; i < row.columns; ++i) {
      const int64_t column = row.first_column + i;
      destination[i] = table[(byte(column >> 1) >> (4 * (column & 1))) & 15];
    }
  }
}

void dequantize_row(const Operand& operand, const Block& row, float* destination) {
  widen_stored_row(operand, row, destination);
  const float global = operand.global(row.batch, row.first_row);
  for (int begin = 0, end = 0; begin < row.columns; begin = end) {
    const int64_t column = row.first_column + begin;
    const int64_t left_in_block = operand.block_columns - column % operand.block_columns;
    end = begin + static_cast<int>(std::min<int64_t>(left_in_block, row.columns - begin));
    const float scale = operand.scale(row.batch, row.first_row, column);
    for (int i = begin; i < end; ++i) destination[i] = destination[i] * scale * global;
  }
}

// Reads along the source's rows, four at a time, and interleaves them, which compiles to vector shuffles.
void pack_transposing(const Operand& operand, const Block& panel, int width, float* packed) {
  constexpr int kRows = 4;
  constexpr int kColumns = 128;
  for (int row = 0; row < panel.rows; row += kRows) {
    for (int column = 0; column < panel.columns; column += kColumns) {
      const int rows = std::min(kRows, panel.rows - row);
      const int columns = std::min(kColumns, panel.columns - column);
      float runs[kRows][kColumns];
      pack_rows(operand, {panel.batch, panel.first_row + row, panel.first_column + column, rows, columns},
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
  visit_dtype(matrix.dtype,
              [&](auto type) { pack_rows_of<type.kValue>(matrix, block, packed, packed_stride); });
}

void pack_rows(const Operand& operand, const Block& block, float* packed, int64_t packed_stride) {
  if (is_plain(operand.values.dtype)) return pack_rows(operand.values, block, packed, packed_stride);
  for (int row = 0; row < block.rows; ++row) {
    dequantize_row(operand, {block.batch, block.first_row + row, block.first_column, 1, block.columns},
                   packed + row * packed_stride);
  }
}

void store_rows(const Matrix& matrix, const Block& block, const float* values, int64_t stride) {
  visit_dtype(matrix.dtype, [&](auto type) { store_rows_as<type.kValue>(matrix, block, values, stride); });
}

void pack_panels(const Operand& operand, const Block& block, int width, float* packed) {
  const int64_t panel_size = int64_t{width} * block.columns;
  for (int row = 0; row < block.rows; row += width, packed += panel_size) {
    const Block panel{block.batch, block.first_row + row, block.first_column,
                      std::min(width, block.rows - row), block.columns};
    if (panel.rows < width) std::fill_n(packed, panel_size, 0.0F);
    if (is_plain(operand.values.dtype) && (operand.values.row_stride == 1 || panel.columns < kShortRow)) {
      pack_rows(operand.values.transposed(),
                {panel.batch, panel.first_column, panel.first_row, panel.columns, panel.rows}, packed, width);
    } else {
      pack_transposing(operand, panel, width, packed);
    }
  }
}

}  // namespace ridgeline::cpu
