// A GEMM operand: a batch of matrices that may be quantised. A real value is (the stored value - its block's
// zero point) x its block's scale x the global scale.
#pragma once

#include "core/matrix.h"
#include "core/narrow.h"

namespace ridgeline {

// The size of a scale block that covers its whole axis, however long that is.
inline constexpr int64_t kWholeAxis = int64_t{1} << 62;

// The address and bit offset of one of several values that are packed into an element.
struct Slot {
  std::byte* address;
  int shift;
};

struct Operand {
  Matrix values;
  Matrix scales;        // Absent if the values are plain.
  Matrix global_scale;  // fp32, and optional. It may differ from row to row.
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  // 4-bit values are packed two to a byte, and UE8M0 scales four to an int32. Those that share an element are
  // neighbours in a row, or in a column if this is set.
  bool packs_rows = false;
  // Whether the operand is safe to load before the PDL (programmatic dependent launch) wait: the previous
  // kernel writes no part of it.
  bool pdl_safe = false;
  // For the gate or up half of a gated weight: row r is row first_row + r * row_step of the whole weight.
  // `values` already views only those rows, unless each of its bytes packs two rows.
  int64_t first_row = 0;
  int64_t row_step = 1;
  Matrix zeros = {};  // Optional, and only of integers: a code for each block, in a byte of its own.

  RL_HOST_DEVICE bool quantized() const { return scales.present(); }
  RL_HOST_DEVICE bool pairs_rows() const { return packs_rows && is_pair(values.dtype); }

  RL_HOST_DEVICE Slot value_slot(BatchIndex batch, int64_t row, int64_t column) const {
    if (!is_pair(values.dtype)) return {values.address(batch, row, column), 0};
    return packed_slot<2>(values, batch, packs_rows ? first_row + row * row_step : row, column);
  }

  // The address of the scale of the block with these indices. Packed scales are addressed as bytes.
  RL_HOST_DEVICE std::byte* scale_address(BatchIndex batch, int64_t block_row, int64_t block_column) const {
    if (scales.dtype != Dtype::kInt32) return scales.address(batch, block_row, block_column);
    const Slot slot = packed_slot<4>(scales, batch, block_row, block_column);
    return slot.address + slot.shift / 8;
  }

  // The zero point of a value, as a number to subtract from its upcast code.
  RL_HOST_DEVICE float zero(BatchIndex batch, int64_t row, int64_t column) const {
    if (!zeros.present()) return 0.0F;
    const uint32_t code = read_at<uint8_t>(zeros.address(
        batch, block_of(first_row + row * row_step, block_rows), block_of(column, block_columns)));
    return values.dtype == Dtype::kInt8 ? Int8::upcast(code) : Int4::upcast(code);
  }

  // A value before its scales.
  RL_HOST_DEVICE float stored_value(BatchIndex batch, int64_t row, int64_t column) const {
    if (is_plain(values.dtype)) return values.load(batch, row, column);
    const Slot slot = value_slot(batch, row, column);
    const uint32_t byte = read_at<uint8_t>(slot.address);
    const uint32_t code = is_pair(values.dtype) ? (byte >> slot.shift) % 16 : byte;
    return visit_narrow<float>(values.dtype, [&](auto format) { return format.upcast(code); }) -
           zero(batch, row, column);
  }

  RL_HOST_DEVICE uint32_t scale_bits(BatchIndex batch, int64_t block_row, int64_t block_column) const {
    const std::byte* address = scale_address(batch, block_row, block_column);
    return is_plain(scales.dtype) ? load_bits(address, scales.dtype) : read_at<uint8_t>(address);
  }
  RL_HOST_DEVICE float upcast_scale(uint32_t bits) const {
    if (is_plain(scales.dtype)) return upcast(bits, scales.dtype);
    return scales.dtype == Dtype::kFloat8E4m3 ? E4m3::upcast(bits) : upcast_e8m0(bits);
  }
  RL_HOST_DEVICE float block_scale(BatchIndex batch, int64_t block_row, int64_t block_column) const {
    return upcast_scale(scale_bits(batch, block_row, block_column));
  }

  // The block scale and the global scale of a value. Each is 1 if absent.
  RL_HOST_DEVICE float scale(BatchIndex batch, int64_t row, int64_t column) const {
    if (!quantized()) return 1.0F;
    return block_scale(batch, block_of(first_row + row * row_step, block_rows),
                       block_of(column, block_columns));
  }
  RL_HOST_DEVICE float global(BatchIndex batch, int64_t row) const {
    return global_of_whole(batch, first_row + row * row_step);
  }
  RL_HOST_DEVICE float global_of_whole(BatchIndex batch, int64_t row_of_whole) const {
    return global_scale.present() ? read_at<float>(global_scale.address(batch, row_of_whole, 0)) : 1.0F;
  }

  RL_HOST_DEVICE float load(BatchIndex batch, int64_t row, int64_t column) const {
    return stored_value(batch, row, column) * scale(batch, row, column) * global(batch, row);
  }

  // Valid only for a whole matrix, not for a view that `rows` made.
  Operand transposed() const {
    return {values.transposed(),
            scales.transposed(),
            global_scale.transposed(),
            block_columns,
            block_rows,
            !packs_rows,
            pdl_safe,
            first_row,
            row_step,
            zeros.transposed()};
  }
  Operand rows(int64_t first, int64_t step) const {
    Operand part = *this;
    part.first_row = first;
    part.row_step = step;
    if (!pairs_rows()) {
      part.values.data = values.address({}, first, 0);
      part.values.row_stride *= step;
    }
    return part;
  }

 private:
  // Returns index / block, avoiding the 64-bit division for the commonest block sizes.
  RL_HOST_DEVICE static int64_t block_of(int64_t index, int64_t block) {
    if (index < block) return 0;
    return block == 1 ? index : index / block;
  }

  template <int kPerElement>
  RL_HOST_DEVICE Slot packed_slot(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column) const {
    const auto index = static_cast<uint64_t>(packs_rows ? row : column);
    const auto element = static_cast<int64_t>(index / kPerElement);
    return {matrix.address(batch, packs_rows ? element : row, packs_rows ? column : element),
            static_cast<int>(index % kPerElement) * (kPerElement == 2 ? 4 : 8)};
  }
};

template <class Visit>
void for_each_address(Operand& operand, Visit&& visit) {
  auto& [values, scales, global_scale, block_rows, block_columns, packs_rows, pdl_safe, first_row, row_step,
         zeros] = operand;
  for (Matrix* matrix : {&values, &scales, &global_scale, &zeros}) visit(matrix->data);
}

}  // namespace ridgeline
