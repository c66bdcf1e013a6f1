// Packs, upcasts and dequantises blocks of matrices into fp32, and rounds and stores results.
#include "backend/cpu/pack.h"

#include <algorithm>
#include <array>

#include "backend/cpu/vectorised.h"

namespace ridgeline::cpu {
namespace {

template <Dtype kDtype>
void pack_rows_of(const Matrix& matrix, const Block& block, float* packed, int64_t packed_stride) {
  const std::byte* first = matrix.address(block.batch, block.first_row, block.first_column);
  const auto upcast_with = [&](auto step) {
    const int columns = block.columns;
    for (int64_t row = 0; row < block.rows; ++row) {
      const std::byte* from = first + row * matrix.row_stride * size_of(kDtype);
      float* __restrict to = packed + row * packed_stride;
      for (int i = 0; i < columns; ++i)
        to[i] = upcast(load_bits(from + i * step * size_of(kDtype), kDtype), kDtype);
    }
  };
  // With the step a constant, the compiler vectorises the loop.
  if (matrix.column_stride == 1)
    return vectorised([&] { upcast_with(std::integral_constant<int64_t, 1>()); });
  upcast_with(matrix.column_stride);
}

template <Dtype kDtype>
void store_rows_as(const Matrix& matrix, const Block& block, const float* values, int64_t stride) {
  std::byte* first = matrix.address(block.batch, block.first_row, block.first_column);
  const auto store_with = [&](auto step) {
    const int columns = block.columns;
    for (int64_t row = 0; row < block.rows; ++row) {
      const float* __restrict from = values + row * stride;
      std::byte* to = first + row * matrix.row_stride * size_of(kDtype);
      for (int i = 0; i < columns; ++i)
        store_bits(to + i * step * size_of(kDtype), kDtype, round_to(from[i], kDtype));
    }
  };
  if (matrix.column_stride == 1) return vectorised([&] { store_with(std::integral_constant<int64_t, 1>()); });
  store_with(matrix.column_stride);
}

const std::array<float, 256>& code_values(Dtype dtype) {
  return *visit_narrow<const std::array<float, 256>*>(dtype, [](auto format) {
    static const auto table = [] {
      std::array<float, 256> values{};
      for (uint32_t code = 0; code < 2U << decltype(format)::kSignShift; ++code)
        values[code] = decltype(format)::upcast(code);
      return values;
    }();
    return &table;
  });
}

void upcast_stored_row(const Operand& operand, const Block& row, float* destination) {
  const std::array<float, 256>& table = code_values(operand.values.dtype);
  const Slot start = operand.value_slot(row.batch, row.first_row, 0);
  const auto byte = [&, stride = operand.values.column_stride](int64_t index) {
    return read_at<uint8_t>(start.address + index * stride);
  };
  if (!is_pair(operand.values.dtype) && operand.values.column_stride == 1) {
    visit_narrow(operand.values.dtype, [&](auto format) {
      vectorised([=, codes = start.address + row.first_column, count = row.columns] {
        for (int i = 0; i < count; ++i) destination[i] = format.upcast(read_at<uint8_t>(codes + i));
      });
    });
  } else if (!is_pair(operand.values.dtype)) {
    for (int i = 0; i < row.columns; ++i) destination[i] = table[byte(row.first_column + i)];
  } else if (operand.values.dtype == Dtype::kInt4Pair && !operand.packs_rows &&
             operand.values.column_stride == 1 && (row.first_column | row.columns) % 2 == 0) {
    vectorised([=, codes = start.address + row.first_column / 2, count = int64_t{row.columns} / 2] {
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t pair = read_at<uint8_t>(codes + i);
        destination[2 * i] = Int4::upcast(pair);
        destination[2 * i + 1] = Int4::upcast(pair >> 4);
      }
    });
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
  upcast_stored_row(operand, row, destination);
  const float global = operand.global(row.batch, row.first_row);
  for (int begin = 0, end = 0; begin < row.columns; begin = end) {
    const int64_t column = row.first_column + begin;
    const int64_t left_in_block = operand.block_columns - column % operand.block_columns;
    end = begin + static_cast<int>(std::min<int64_t>(left_in_block, row.columns - begin));
    const float scale = operand.scale(row.batch, row.first_row, column);
    const float zero = operand.zero(row.batch, row.first_row, column);
    for (int i = begin; i < end; ++i) destination[i] = (destination[i] - zero) * scale * global;
  }
}

void pack_transposing(const Operand& operand, const Block& panel, const Microkernel& kernel, float* packed) {
  const Matrix& values = operand.values;
  if (values.dtype == Dtype::kFloat32 && values.column_stride == 1 && panel.rows == kernel.columns) {
    const std::byte* first = values.address(panel.batch, panel.first_row, panel.first_column);
    return kernel.transpose(reinterpret_cast<const float*>(first), values.row_stride, panel.columns, packed);
  }
  constexpr int kColumns = 128;
  for (int column = 0; column < panel.columns; column += kColumns) {
    const int columns = std::min(kColumns, panel.columns - column);
    alignas(64) float rows[kMaxPanelWidth][kColumns];
    pack_rows(operand, {panel.batch, panel.first_row, panel.first_column + column, panel.rows, columns},
              rows[0], kColumns);
    for (int row = panel.rows; row < kernel.columns; ++row) std::fill_n(rows[row], columns, 0.0F);
    kernel.transpose(rows[0], kColumns, columns, packed + int64_t{column} * kernel.columns);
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

void prefetch(const Matrix& matrix, const Block& block) {
  constexpr int kLineBytes = 64;
  if (!is_plain(matrix.dtype) || matrix.column_stride != 1) return;
  for (int row = 0; row < block.rows; ++row) {
    const std::byte* first = matrix.address(block.batch, block.first_row + row, block.first_column);
    for (int byte = 0; byte < block.columns * size_of(matrix.dtype); byte += kLineBytes)
      __builtin_prefetch(first + byte, 0, 2);
  }
}

bool all_finite(const float* values, int64_t count) {
  int non_finite = 0;
  vectorised([&] {
    for (int64_t i = 0; i < count; ++i)
      non_finite |= (same_bits<uint32_t>(values[i]) & kFloatExponent) == kFloatExponent ? 1 : 0;
  });
  return non_finite == 0;
}

void pack_panel(const Operand& operand, const Block& panel, const Microkernel& kernel, float* packed) {
  if (!is_plain(operand.values.dtype) || (operand.values.row_stride != 1 && panel.columns >= kShortRow))
    return pack_transposing(operand, panel, kernel, packed);
  if (panel.rows < kernel.columns) std::fill_n(packed, kernel.columns * panel.columns, 0.0F);
  pack_rows(operand.values.transposed(),
            {panel.batch, panel.first_column, panel.first_row, panel.columns, panel.rows}, packed,
            kernel.columns);
}

}  // namespace ridgeline::cpu
