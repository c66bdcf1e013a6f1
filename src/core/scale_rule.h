// How quantisation derives a block's scale from its amax (largest magnitude). Every step is one correctly
// rounded fp32 operation, so all back ends give the same bytes.
#pragma once

#include "core/operand.h"

namespace ridgeline {

enum class ScaleRounding : uint8_t { kNone, kUpToPowerOfTwo, kToE4m3, kToFloat16, kToBfloat16 };

struct BlockScale {
  float scale;       // NaN if the block holds an infinity or a NaN. Its values are then stored as zeros.
  float multiplier;  // What real values are multiplied by to give stored ones.

  RL_HOST_DEVICE bool valid() const {
    return (same_bits<uint32_t>(scale) & kFloatMagnitude) < kFloatExponent;
  }
};

// Magnitudes are compared as integers, where a NaN is the largest.
RL_HOST_DEVICE uint32_t magnitude_bits(float value) { return same_bits<uint32_t>(value) & kFloatMagnitude; }

struct ScaleRule {
  float largest = 0;  // The stored value that a block's largest magnitude maps to.
  float least_magnitude = 0;
  // A lower bound on the scale, which keeps the multiplier finite.
  float least_scale = 0x1p-126F;
  ScaleRounding rounding = ScaleRounding::kNone;

  RL_HOST_DEVICE BlockScale choose(uint32_t amax_bits, float global) const {
    if (amax_bits >= kFloatExponent || magnitude_bits(global) >= kFloatExponent)
      return {same_bits<float>(uint32_t{kFloatNan}), 0.0F};
    float scale = fmaxf(same_bits<float>(amax_bits), least_magnitude) / largest;
    if (rounding == ScaleRounding::kToE4m3) scale = E4m3::upcast(E4m3::round(scale / global));
    if (rounding == ScaleRounding::kToFloat16) scale = upcast_float16(round_to_float16(scale));
    if (rounding == ScaleRounding::kToBfloat16) scale = upcast_bfloat16(round_to_bfloat16(scale));
    scale = fmaxf(scale, least_scale);
    if (rounding == ScaleRounding::kUpToPowerOfTwo)
      scale =
          same_bits<float>((same_bits<uint32_t>(scale) + (1U << kFloatFractionBits) - 1) & kFloatExponent);
    return {scale, 1.0F / (scale * global)};
  }
};

// Stores a block's scale. `last` says that the block ends its row, in which case the rest of a packed word is
// padded with scales of 1.
RL_HOST_DEVICE void store_scale(const Operand& target, BatchIndex batch, int64_t block_row,
                                int64_t block_column, bool last, const BlockScale& block) {
  std::byte* address = target.scale_address(batch, block_row, block_column);
  const Dtype dtype = target.scales.dtype;
  if (is_plain(dtype)) return store_bits(address, dtype, round_to(block.scale, dtype));
  if (dtype == Dtype::kFloat8E4m3)
    return write_at(address, static_cast<uint8_t>(block.valid() ? E4m3::round(block.scale) : 0x7f));
  write_at(address, static_cast<uint8_t>(same_bits<uint32_t>(block.scale) >> kFloatFractionBits));
  if (dtype == Dtype::kInt32 && last) {
    for (int64_t i = 1; (block_column + i) % 4 != 0; ++i) write_at(address + i, uint8_t{127});
  }
}

}  // namespace ridgeline
