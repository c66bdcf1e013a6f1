// A borrowed view of a quantised array's parts.
#pragma once

#include "core/tensor.h"

namespace ridgeline {

enum class Format : uint8_t { kFp8E4m3, kFp8E5m2, kMxfp4, kNvfp4, kInt4, kInt8 };

struct FormatSpec {
  std::string_view name;
  Dtype values;
  // The block size and scale type that `quantize` uses by default.
  int block_columns;
  Dtype scales;
};

inline constexpr std::array kFormats = {FormatSpec{"fp8_e4m3", Dtype::kFloat8E4m3, 128, Dtype::kFloat32},
                                        FormatSpec{"fp8_e5m2", Dtype::kFloat8E5m2, 128, Dtype::kFloat32},
                                        FormatSpec{"mxfp4", Dtype::kFloat4Pair, 32, Dtype::kUint8},
                                        FormatSpec{"nvfp4", Dtype::kFloat4Pair, 16, Dtype::kFloat8E4m3},
                                        FormatSpec{"int4", Dtype::kInt4Pair, 128, Dtype::kFloat32},
                                        FormatSpec{"int8", Dtype::kInt8, 128, Dtype::kFloat32}};

inline constexpr std::array kFormatNames = {kFormats[0].name, kFormats[1].name, kFormats[2].name,
                                            kFormats[3].name, kFormats[4].name, kFormats[5].name};

// A format and the shape of a scale block on the last two axes, where -1 is the whole axis.
struct Scheme {
  Format format = Format::kFp8E4m3;
  int64_t block_rows = 1;
  int64_t block_columns = -1;

  const FormatSpec& spec() const { return kFormats[static_cast<size_t>(format)]; }
  bool is_four_bit() const { return is_pair(spec().values); }
  bool is_integer() const { return ridgeline::is_integer(spec().values); }
  // 4-bit values and UE8M0 scales are packed along the axis that the blocks lie along.
  bool packs_rows() const { return block_columns == 1 && block_rows != 1; }
  bool operator==(const Scheme&) const = default;
};

// The third part is optional. An integer format's is its zero points, and any other's is its global scale.
struct Quantized {
  Scheme scheme;
  Tensor data;
  Tensor scales;
  Tensor third;
  bool has_third = false;

  Tensor& part(int index) { return index == 0 ? data : index == 1 ? scales : third; }
  std::string_view part_name(int index) const {
    if (index < 2) return index == 0 ? "data" : "scales";
    return scheme.is_integer() ? "zeros" : "global_scale";
  }
};

}  // namespace ridgeline
