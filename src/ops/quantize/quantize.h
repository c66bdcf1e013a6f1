// Quantising as a step of another operation.
#pragma once

#include <optional>

#include "dispatch/program.h"

namespace ridgeline {

inline constexpr std::array<std::string_view, 5> kOptionalFormats = {"none", kFormatNames[0], kFormatNames[1],
                                                                     kFormatNames[2], kFormatNames[3]};

// The format at that index of kOptionalFormats, with its usual blocks and scales.
std::optional<QuantizedSpec> optional_spec(int choice);

// The choices of quantize's scale_format.
enum class ScaleFormat : uint8_t {
  kAuto,
  kFloat32,
  kUe8m0,
  kUe8m0Packed,
  kUe8m0Float32,
  kE4m3,
  kFloat16,
  kBfloat16
};

// Scales are rounded to their storage dtype. fp32 scales are rounded only if `power_of_two` is set.
struct ScaleSettings {
  bool power_of_two = false;
  float least_magnitude = 0;
  const Tensor* given = nullptr;  // A static scale, which is used as it is.
};

// Throws unless a static scale can be given for this kind of result.
void check_given_scale(std::string_view name, const Tensor& scale, const QuantizedSpec& spec);

void lower_quantize(const Tensor& source, const Tensor& out, const ScaleSettings& settings, Program& program);
void lower_dequantize(const Tensor& source, const Tensor& out, Program& program);

}  // namespace ridgeline
