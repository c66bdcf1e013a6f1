#include "backend/cpu/streaming.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/vectorised.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

// A step may reach past the last block, and a load of scales past that.
constexpr int kSpareScales = kLongestDotStep / kFinestDotBlock + kWidestPanel;

using Scales = std::array<float, kMostStreamedDepth / kFinestDotBlock + kSpareScales>;

// Of one row of weights, with its global scale.
void upcast_scales(const Operand& weight, const Block& row, int count, float* scales) {
  const int64_t block_row = (weight.first_row + row.first_row * weight.row_step) / weight.block_rows;
  const int64_t first = row.first_column / weight.block_columns;
  const float global = weight.global(row.batch, row.first_row);
  const std::byte* bytes = weight.scale_address(row.batch, block_row, first);
  const Dtype dtype = weight.scales.dtype;
  vectorised([=, &weight] {
    const auto upcast_with = [&](auto scale_at) {
      for (int i = 0; i < count; ++i) scales[i] = scale_at(i) * global;
    };
    if (is_plain(dtype) || weight.scales.column_stride != 1)
      return upcast_with([&](int i) { return weight.block_scale(row.batch, block_row, first + i); });
    if (dtype == Dtype::kFloat8E4m3)
      return upcast_with([&](int i) { return E4m3::upcast(read_at<uint8_t>(bytes + i)); });
    upcast_with([&](int i) { return upcast_e8m0(read_at<uint8_t>(bytes + i)); });
  });
}

// A row's last step may be partial, and is then read from a copy that zeros fill up.
class Ends {
 public:
  Ends(const MicroDots& whole, int depth) : dots_(whole) {
    const int bits = bits_of(whole.dtype);
    dots_.depth = depth > whole.depth ? kLongestDotStep : 0;
    for (int row = 0; row < kDottedRows && dots_.depth > 0; ++row) {
      bytes_[row].fill({});
      std::copy_n(whole.rows[row] + whole.depth * bits / 8, ceil_div((depth - whole.depth) * bits, 8),
                  bytes_[row].begin());
      dots_.rows[row] = bytes_[row].data();
      dots_.scales[row] += whole.depth >> whole.block_shift;
    }
  }

  void add(const MicroDots& whole, const Microkernel& kernel) {
    if (dots_.depth == 0) return;
    dots_.input = whole.input + whole.depth;
    dots_.sums = whole.sums;
    kernel.dot(dots_);
  }

 private:
  MicroDots dots_;
  std::array<std::array<std::byte, kLongestDotStep * sizeof(float)>, kDottedRows> bytes_;
};

}  // namespace

bool can_stream(const Operand& weight, int64_t k) {
  if (weight.values.column_stride != 1 || k < kLongestDotStep) return false;
  if (is_plain(weight.values.dtype)) return true;
  const int64_t block = weight.block_columns;
  const bool even_blocks = block >= kFinestDotBlock && std::has_single_bit(static_cast<uint64_t>(block));
  return weight.quantized() && !weight.packs_rows && (even_blocks || block >= k);
}

int streamed_depth(int depth) { return round_up(depth, kLongestDotStep); }

void stream(const Operand& weight, const Block& block, float* inputs, int input_rows,
            const Microkernel& kernel, float* sums, int64_t stride) {
  const int64_t pitch = streamed_depth(block.columns);
  for (int64_t i = 0; i < input_rows; ++i) {
    std::fill(inputs + i * pitch + block.columns, inputs + (i + 1) * pitch, 0.0F);
    kernel.arrange(weight.values.dtype, inputs + i * pitch, static_cast<int>(pitch));
  }
  const auto block_length =
      static_cast<unsigned>(std::min<int64_t>(weight.block_columns, kMostStreamedDepth));
  MicroDots dots{.dtype = weight.values.dtype,
                 .depth = block.columns - block.columns % kLongestDotStep,
                 .block_shift = std::countr_zero(std::bit_ceil(block_length))};
  const int blocks = weight.quantized() ? ceil_div(block.columns, 1 << dots.block_shift) : 0;
  std::array<Scales, kDottedRows> scales;
  for (Scales& of_row : scales) std::fill_n(&of_row[blocks], kSpareScales, 0.0F);

  // Each of the rows that go together walks its own part of the block. Where the weight is dense that is one
  // long run of memory, which the hardware prefetches best.
  const int part = ceil_div(block.rows, kDottedRows);
  for (int first = 0; first < part; ++first) {
    for (int j = 0; j < kDottedRows; ++j) {
      const int64_t row = block.first_row + std::min(first + j * part, block.rows - 1);
      dots.rows[j] = weight.value_slot(block.batch, row, block.first_column).address;
      dots.scales[j] = scales[j].data();
      if (blocks > 0) upcast_scales(weight, {block.batch, row, block.first_column}, blocks, scales[j].data());
    }
    Ends ends(dots, block.columns);
    for (int64_t i = 0; i < input_rows; ++i) {
      std::array<float, kDottedRows> found{};
      dots.input = inputs + i * pitch;
      dots.sums = found.data();
      kernel.dot(dots);
      ends.add(dots, kernel);
      for (int j = 0; j < kDottedRows && first + j * part < block.rows; ++j)
        sums[i * stride + first + int64_t{j} * part] += found[j];
    }
  }
}

}  // namespace ridgeline::cpu
