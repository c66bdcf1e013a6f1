#include "dispatch/quantized.h"

#include "core/error.h"

namespace ridgeline {
namespace {

constexpr int kScalesPerWord = 4;

void check_scheme(std::string_view name, const Scheme& scheme) {
  const auto refuse = [&](std::string_view need) {
    fail(Failure::kInvalidValue, name, " has block (", scheme.block_rows, ", ", scheme.block_columns,
         "), but ", need);
  };
  for (const int64_t size : {scheme.block_rows, scheme.block_columns}) {
    if ((size < 1 && size != -1) || size > kWholeAxis)
      refuse("each size must be positive, or -1 for the whole axis");
  }
  if (!scheme.is_four_bit()) return;
  const int64_t length = scheme.packs_rows() ? scheme.block_rows : scheme.block_columns;
  if ((!scheme.packs_rows() && scheme.block_rows != 1) || (length != -1 && length % 2 != 0))
    refuse("a 4-bit block must be an even number of values along one axis");
}

// The axis along which 4-bit values and UE8M0 scales are packed. It is negative if the array lacks that axis.
int packed_axis(const Scheme& scheme, int rank) { return rank - (scheme.packs_rows() ? 2 : 1); }

void check_rank(std::string_view name, const Dims& shape, const Scheme& scheme) {
  if (packed_axis(scheme, shape.size()) >= 0) return;
  fail(Failure::kInvalidValue, name, " has shape ", shape, ", but needs at least ",
       scheme.packs_rows() ? "two axes" : "one axis");
}

Sizes scales_shape(const Sizes& shape, const Scheme& scheme, Dtype scale_dtype) {
  const auto count = [](Size& size, int64_t block) { size = block == -1 ? 1 : block_count(size, block); };
  Sizes counts = shape;
  count(counts.back(), scheme.block_columns);
  if (shape.size() > 1) count(counts[shape.size() - 2], scheme.block_rows);
  if (scale_dtype == Dtype::kInt32) count(counts[packed_axis(scheme, shape.size())], kScalesPerWord);
  return counts;
}

// The codes of int4 are unsigned, and those of int8 signed. Zero points are codes too.
void check_integer_dtypes(std::string_view name, const Quantized& parts) {
  const Dtype codes = parts.scheme.is_four_bit() ? Dtype::kUint8 : Dtype::kInt8;
  const auto check = [&](int part, Dtype dtype, bool suits, std::string_view needed) {
    if (suits) return;
    fail(Failure::kInvalidType, ArrayName{name, parts.part_name(part)}, " is ", name_of(dtype), ", but for ",
         parts.scheme.spec().name, " must be ", needed);
  };
  check(0, parts.data.dtype, parts.data.dtype == codes, name_of(codes));
  check(1, parts.scales.dtype, is_plain(parts.scales.dtype), "float32, bfloat16 or float16");
  if (parts.has_third) check(2, parts.third.dtype, parts.third.dtype == codes, name_of(codes));
}

void check_dtypes(std::string_view name, const Quantized& parts) {
  if (parts.scheme.is_integer()) return check_integer_dtypes(name, parts);
  const FormatSpec& format = parts.scheme.spec();
  if (const Dtype data = parts.data.dtype;
      data != format.values && data != Dtype::kUint8 && data != Dtype::kInt8) {
    fail(Failure::kInvalidType, name, ".data is ", name_of(data), ", but for ", format.name, " must be ",
         name_of(format.values), " or uint8");
  }
  if (const Dtype scales = parts.scales.dtype;
      scales == Dtype::kFloat8E5m2 || scales == Dtype::kFloat4Pair || scales > Dtype::kUint8) {
    fail(Failure::kInvalidType, name, ".scales is ", name_of(scales),
         ", but must be float32, bfloat16, float16, float8_e4m3fn, float8_e8m0fnu, uint8 or int32");
  }
  if (parts.has_third && parts.third.dtype != Dtype::kFloat32) {
    fail(Failure::kInvalidType, name, ".global_scale is ", name_of(parts.third.dtype),
         ", but must be float32");
  }
}

// uint8 scales are the bytes of E4M3 values in NVFP4, and of UE8M0 values in every other format.
bool uint8_scales_are_e4m3(const Scheme& scheme) { return scheme.format == Format::kNvfp4; }

// [..., K / 32, 16] becomes [..., K / 2].
void merge_block_axis(std::string_view name, Quantized& parts) {
  Tensor& data = parts.data;
  const int rank = parts.scales.rank();
  if (!parts.scheme.is_four_bit() || rank == 0 || data.rank() != rank + 1 ||
      2 * data.shape[rank] != parts.scheme.block_columns ||
      data.shape[rank - 1] != parts.scales.shape.back()) {
    return;
  }
  if (data.shape[rank - 1] > 1 && !data.empty() &&
      data.strides[rank - 1] != data.shape[rank] * data.strides[rank]) {
    fail(Failure::kInvalidValue, name, ".data has shape ", data.shape, " and strides ", data.strides,
         ", but its last two axes must form one; reshape it");
  }
  data.shape[rank - 1] *= data.shape[rank];
  data.shape.remove(rank);
  data.strides.remove(rank - 1);
}

// Gives the scales back their missing axes. An axis that a single scale covers may have been left out, and
// leading axes broadcast.
void restore_axes(const ArrayName& name, Tensor& part, const Dims& full, const Scheme& scheme) {
  const Dims given = part.shape;
  const int rank = full.size();
  if (part.rank() < rank && scheme.block_columns == -1) part.insert_unit_axis(part.rank());
  if (part.rank() < rank && part.rank() > 0 && scheme.block_rows == -1)
    part.insert_unit_axis(part.rank() - 1);
  while (part.rank() < rank) part.insert_unit_axis(0);
  while (part.rank() > rank && part.shape[0] == 1) {
    part.shape.remove(0);
    part.strides.remove(0);
  }
  bool fits = part.rank() == rank;
  for (int axis = 0; fits && axis < rank; ++axis)
    fits = part.shape[axis] == full[axis] || (part.shape[axis] == 1 && axis < rank - 2);
  if (fits) return;
  fail(Failure::kInvalidValue, name, " has shape ", given, ", but must be ", full, " for blocks of (",
       scheme.block_rows, ", ", scheme.block_columns, ')');
}

}  // namespace

void assemble_quantized(std::string_view name, Quantized& parts, Tensor& tensor) {
  const Scheme& scheme = parts.scheme;
  check_scheme(name, scheme);
  check_dtypes(name, parts);
  if (parts.scales.dtype == Dtype::kUint8 && uint8_scales_are_e4m3(scheme))
    parts.scales.dtype = Dtype::kFloat8E4m3;
  merge_block_axis(name, parts);
  check_rank(name, parts.data.shape, scheme);
  tensor = parts.data;
  tensor.parts = &parts;
  tensor.dtype = scheme.spec().values;
  if (scheme.is_four_bit()) tensor.shape[packed_axis(scheme, tensor.rank())] *= 2;

  const Sizes shape = as_sizes(tensor.shape);
  restore_axes({name, "scales"}, parts.scales, as_dims(scales_shape(shape, scheme, parts.scales.dtype)),
               scheme);
  if (parts.has_third) {
    // Matrices that were joined each keep their global scale, so there may be one for each row.
    const bool by_row = parts.third.rank() == tensor.rank() && parts.third.size_from_end(1) > 1;
    const Scheme covered = scheme.is_integer() ? scheme : Scheme{scheme.format, by_row ? 1 : -1, -1};
    restore_axes({name, parts.part_name(2)}, parts.third,
                 as_dims(scales_shape(shape, covered, Dtype::kFloat32)), covered);
  }
  for_each_part(name, tensor, [&](const ArrayName& part_name, const Tensor& part) {
    if (part.device == tensor.device) return;
    fail(Failure::kInvalidValue, part_name, " is on ", part.device, ", but must be on ", tensor.device,
         " like ", name, ".data");
  });
}

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, tensor.stride_from_end(1), tensor.stride_from_end(0)};
}

Operand operand_of(const Tensor& tensor) {
  Operand operand{.values = matrix_of(tensor), .pdl_safe = tensor.constant};
  const Quantized* parts = tensor.parts;
  if (parts == nullptr) return operand;
  operand.scales = matrix_of(parts->scales);
  if (operand.scales.dtype == Dtype::kUint8) operand.scales.dtype = Dtype::kFloat8E8m0;
  if (parts->has_third)
    (parts->scheme.is_integer() ? operand.zeros : operand.global_scale) = matrix_of(parts->third);
  const auto block = [](int64_t given, int64_t size) {
    return given == -1 || (given >= size && size > 0) ? kWholeAxis : given;
  };
  operand.block_rows = block(parts->scheme.block_rows, tensor.size_from_end(1));
  operand.block_columns = block(parts->scheme.block_columns, tensor.size_from_end(0));
  operand.packs_rows = parts->scheme.packs_rows();
  return operand;
}

QuantizedSpec default_spec(Format format) {
  const FormatSpec& spec = kFormats[static_cast<size_t>(format)];
  return {{format, 1, spec.block_columns}, spec.scales, format == Format::kNvfp4};
}

void check_quantizable(std::string_view name, const Dims& shape, const Scheme& scheme) {
  check_scheme(name, scheme);
  check_rank(name, shape, scheme);
  if (scheme.is_four_bit() && shape[packed_axis(scheme, shape.size())] % 2 != 0)
    fail(Failure::kInvalidValue, name, " has shape ", shape,
         ", but a 4-bit format needs an even size along its blocks");
}

SmallVector<ResultType, 3> parts_of(const ResultType& result) {
  if (!result.quantized) return {result};
  const auto& [scheme, scale_dtype, has_global_scale] = *result.quantized;
  const Sizes& shape = result.shape;
  // A call with symbolic sizes has not been checked.
  check_scheme("the result", scheme);
  const int packed = packed_axis(scheme, shape.size());
  if (packed < 0) fail(Failure::kInvalidValue, "the result has too few axes for its blocks");

  SmallVector<ResultType, 3> parts{{shape, scheme.spec().values},
                                   {scales_shape(shape, scheme, scale_dtype), scale_dtype}};
  // Where uint8 would be read back as E4M3, UE8M0 scales need their own dtype.
  if (scale_dtype == Dtype::kUint8 && uint8_scales_are_e4m3(scheme)) parts[1].dtype = Dtype::kFloat8E8m0;
  if (scheme.is_four_bit()) {
    parts[0].shape[packed] = shape[packed] / 2;
    parts[0].dtype = Dtype::kUint8;
  }
  if (has_global_scale) {
    parts.push_back({{}, Dtype::kFloat32});
    for (int axis = 0; axis < shape.size() - 2; ++axis) parts.back().shape.push_back(shape[axis]);
  }
  return parts;
}

}  // namespace ridgeline
