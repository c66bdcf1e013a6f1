// A borrowed view of a quantised array's parts.
#pragma once

#include "core/tensor.h"

namespace ridgeline {

enum class Format : uint8_t { kFp8E4m3, kFp8E5m2, kMxfp4, kNvfp4 };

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
                                        FormatSpec{"nvfp4", Dtype::kFloat4Pair, 16, Dtype::kFloat8E4m3}};

inline constexpr std::array kFormatNames = {kFormats[0].name, kFormats[1].name, kFormats[2].name,
                                            kFormats[3].name};

// A format and the shape of a scale block on the last two axes, where -1 is the whole axis.
struct Scheme {
  Format format = Format::kFp8E4m3;
  int64_t block_rows = 1;
  int64_t block_columns = -1;

  const FormatSpec& spec() const { return kFormats[static_cast<size_t>(format)]; }
  bool is_fp4() const { return spec().values == Dtype::kFloat4Pair; }
  // FP4 values and UE8M0 scales are packed along the axis that the blocks lie along.
  bool packs_rows() const { return block_columns == 1 && block_rows != 1; }
  bool operator==(const Scheme&) const = default;
};

inline constexpr std::array<std::string_view, 3> kPartNames = {"data", "scales", "global_scale"};

struct Quantized {
  Scheme scheme;
  Tensor data;
  Tensor scales;
  Tensor global_scale;
  bool has_global_scale = false;

  Tensor& part(int index) { return index == 0 ? data : index == 1 ? scales : global_scale; }
};

}  // namespace ridgeline
