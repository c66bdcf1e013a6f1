// Drives Microkernel::dot over a block of weights: it upcasts their scales, and handles the ends of rows.
#include "backend/cpu/streaming.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/vectorised.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

// Padding for the scales: a step may reach past the last scale block, and a vector load of scales past that.
constexpr int kSpareScales = kMaxDotStep / kMinScaleBlock + kMaxPanelWidth;

using Scales = std::array<float, kMaxStreamedK / kMinScaleBlock + kSpareScales>;

// Upcasts the block scales of one row of weights, and multiplies them by its global scale.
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
    if (dtype == Dtype::kBfloat16 && weight.scales.column_stride == 1)
      return upcast_with([&](int64_t i) { return upcast_bfloat16(read_at<uint16_t>(bytes + 2 * i)); });
    if (dtype == Dtype::kFloat16 && weight.scales.column_stride == 1)
      return upcast_with([&](int64_t i) { return upcast_float16(read_at<uint16_t>(bytes + 2 * i)); });
    if (is_plain(dtype) || weight.scales.column_stride != 1)
      return upcast_with([&](int i) { return weight.block_scale(row.batch, block_row, first + i); });
    if (dtype == Dtype::kFloat8E4m3)
      return upcast_with([&](int i) { return E4m3::upcast(read_at<uint8_t>(bytes + i)); });
    upcast_with([&](int i) { return upcast_e8m0(read_at<uint8_t>(bytes + i)); });
  });
}

void upcast_zeros(const Operand& weight, const Block& row, int count, float* zeros) {
  const int64_t block_row = (weight.first_row + row.first_row * weight.row_step) / weight.block_rows;
  const std::byte* first =
      weight.zeros.address(row.batch, block_row, row.first_column / weight.block_columns);
  visit_narrow(weight.values.dtype, [&](auto format) {
    for (int i = 0; i < count; ++i)
      zeros[i] = format.upcast(read_at<uint8_t>(first + i * weight.zeros.column_stride));
  });
}

// A row's last step may be partial, and is then read from a zero-padded copy.
class Tails {
 public:
  Tails(const MicroDots& whole, int k) : dots_(whole) {
    const int bits = bits_of(whole.dtype);
    dots_.k = k > whole.k ? kMaxDotStep : 0;
    for (int row = 0; row < kDotRows && dots_.k > 0; ++row) {
      bytes_[row].fill({});
      std::copy_n(whole.rows[row] + whole.k * bits / 8, ceil_div((k - whole.k) * bits, 8),
                  bytes_[row].begin());
      dots_.rows[row] = bytes_[row].data();
      dots_.scales[row] += whole.k >> whole.block_shift;
      dots_.zeros[row] += whole.k >> whole.block_shift;
    }
  }

  void add(const MicroDots& whole, const Microkernel& kernel) {
    if (dots_.k == 0) return;
    dots_.input = whole.input + whole.k;
    dots_.acc = whole.acc;
    kernel.dot(dots_);
  }

 private:
  MicroDots dots_;
  std::array<std::array<std::byte, kMaxDotStep * sizeof(float)>, kDotRows> bytes_;
};

}  // namespace

bool can_stream(const Operand& weight, int64_t k) {
  if (weight.values.column_stride != 1 || k < kMaxDotStep) return false;
  if (is_plain(weight.values.dtype)) return true;
  const int64_t block = weight.block_columns;
  const bool even_blocks = block >= kMinScaleBlock && std::has_single_bit(static_cast<uint64_t>(block));
  return weight.quantized() && !weight.packs_rows && (even_blocks || block >= k);
}

int padded_k(int k) { return round_up(k, kMaxDotStep); }

void stream(const Operand& weight, const Block& block, float* inputs, int input_rows,
            const Microkernel& kernel, float* acc, int64_t stride) {
  const int64_t pitch = padded_k(block.columns);
  for (int64_t i = 0; i < input_rows; ++i) {
    std::fill(inputs + i * pitch + block.columns, inputs + (i + 1) * pitch, 0.0F);
    kernel.reorder_input(weight.values.dtype, inputs + i * pitch, static_cast<int>(pitch));
  }
  const auto block_length = static_cast<unsigned>(std::min<int64_t>(weight.block_columns, kMaxStreamedK));
  MicroDots dots{.dtype = weight.values.dtype,
                 .k = block.columns - block.columns % kMaxDotStep,
                 .block_shift = std::countr_zero(std::bit_ceil(block_length))};
  const int blocks = weight.quantized() ? ceil_div(block.columns, 1 << dots.block_shift) : 0;
  std::array<Scales, kDotRows> scales;
  for (Scales& of_row : scales) std::fill_n(&of_row[blocks], kSpareScales, 0.0F);
  std::array<Scales, kDotRows> zeros;
  for (Scales& of_row : zeros) std::fill_n(of_row.begin(), blocks + kSpareScales, 0.0F);

  // Each of the kDotRows rows of a call walks its own part of the block. Where the weight is dense, each part
  // is one long contiguous range of memory, which the hardware prefetches best.
  const int part = ceil_div(block.rows, kDotRows);
  for (int first = 0; first < part; ++first) {
    for (int j = 0; j < kDotRows; ++j) {
      const int64_t row = block.first_row + std::min(first + j * part, block.rows - 1);
      dots.rows[j] = weight.value_slot(block.batch, row, block.first_column).address;
      dots.scales[j] = scales[j].data();
      dots.zeros[j] = zeros[j].data();
      if (weight.zeros.present())
        upcast_zeros(weight, {block.batch, row, block.first_column}, blocks, zeros[j].data());
      if (blocks > 0) upcast_scales(weight, {block.batch, row, block.first_column}, blocks, scales[j].data());
    }
    Tails tails(dots, block.columns);
    for (int64_t i = 0; i < input_rows; ++i) {
      std::array<float, kDotRows> results{};
      dots.input = inputs + i * pitch;
      dots.acc = results.data();
      kernel.dot(dots);
      tails.add(dots, kernel);
      for (int j = 0; j < kDotRows && first + j * part < block.rows; ++j)
        acc[i * stride + first + int64_t{j} * part] += results[j];
    }
  }
}

}  // namespace ridgeline::cpu
