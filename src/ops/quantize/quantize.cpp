// quantize and dequantize.
#include "ops/quantize/quantize.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/axes.h"

namespace ridgeline {
namespace {

constexpr InputSpec kPlainInput[] = {{.name = "x"}, {.name = "scale", .optional = true}};
constexpr InputSpec kQuantizedInput[] = {{.name = "q", .kind = ArrayKind::kOperand}};

// In the order of ScaleFormat.
constexpr std::array<std::string_view, 8> kScaleFormats = {
    "auto", "float32", "ue8m0", "ue8m0_packed", "ue8m0_float32", "e4m3", "float16", "bfloat16"};
constexpr std::array kScaleDtypes = {Dtype::kFloat32, Dtype::kFloat32,    Dtype::kUint8,   Dtype::kInt32,
                                     Dtype::kFloat32, Dtype::kFloat8E4m3, Dtype::kFloat16, Dtype::kBfloat16};

enum Attribute : uint8_t { kFormat, kBlock, kScaleFormat, kLeastMagnitude };
constexpr AttributeSpec kQuantizeAttributes[] = {
    AttributeSpec::choice("format", kFormatNames), AttributeSpec::integers("block"),
    AttributeSpec::choice("scale_format", kScaleFormats), AttributeSpec::real("least_magnitude")};
constexpr AttributeSpec kDequantizeAttributes[] = {AttributeSpec::choice("out_dtype", kOutDtypeChoices)};

constexpr ResultSpec kQuantizedResult[] = {{.format_attribute = "format", .block_attribute = "block"}};

enum Array : uint8_t { kPlain, kQuantized, kArrays = kQuantized + 3 };

template <class Visit>
void for_each_conversion(const Tensor& plain, const Tensor& quantized, Visit&& visit) {
  Axes<kArrays> axes;
  for (int from_end = 2; from_end < plain.rank(); ++from_end) {
    Axis<kArrays> axis{plain.size_from_end(from_end), {plain.stride_from_end(from_end)}};
    axis.set_operand_strides(kQuantized, quantized, from_end);
    axes.add(axis);
  }
  axes.for_each_batch([&](const Batch<kArrays>& batch) {
    Conversion conversion{plain.size_from_end(1), plain.size_from_end(0), batch.sizes(), matrix_of(plain),
                          operand_of(quantized)};
    batch.place(kPlain, conversion.plain);
    batch.place(kQuantized, conversion.quantized);
    visit(conversion);
  });
}

ScaleRule scale_rule(const Operand& target, const ScaleSettings& settings) {
  ScaleRule rule{largest_value(target.values.dtype), settings.least_magnitude};
  if (target.scales.dtype == Dtype::kFloat8E4m3) {
    rule.rounding = ScaleRounding::kToE4m3;
    rule.least_scale = E4m3::upcast(1);
  } else if (target.scales.dtype == Dtype::kFloat16) {
    rule.rounding = ScaleRounding::kToFloat16;
    rule.least_scale = upcast_float16(1);
  } else if (target.scales.dtype == Dtype::kBfloat16) {
    rule.rounding = ScaleRounding::kToBfloat16;
  } else if (target.scales.dtype != Dtype::kFloat32 || settings.power_of_two) {
    rule.rounding = ScaleRounding::kUpToPowerOfTwo;
  }
  return rule;
}

// Computes each matrix's global scale, which maps its largest magnitude to the format's largest value times
// the largest block scale.
QuantizeProblem global_scale_problem(QuantizeProblem problem) {
  problem.quantized = {
      .scales = problem.quantized.global_scale, .block_rows = kWholeAxis, .block_columns = kWholeAxis};
  problem.rule = {.largest = problem.rule.largest * largest_value(Dtype::kFloat8E4m3),
                  .least_scale = ScaleRule().least_scale / problem.rule.least_scale};
  return problem;
}

QuantizedSpec spec_of(const Arguments& arguments) {
  QuantizedSpec spec = default_spec(arguments.choice<Format>(kFormat));
  const auto [rows, columns] = arguments.pair(kBlock);
  spec.scheme.block_rows = rows;
  spec.scheme.block_columns = columns;
  if (spec.scheme.is_integer()) spec.scale_dtype = arguments.inputs[0]->dtype;
  if (const int choice = arguments.choice(kScaleFormat); choice != 0) spec.scale_dtype = kScaleDtypes[choice];
  spec.has_global_scale = spec.scale_dtype == Dtype::kFloat8E4m3;
  return spec;
}

void check_plain(const Arguments& arguments) {
  const QuantizedSpec spec = spec_of(arguments);
  if (spec.scheme.is_integer() && !is_plain(spec.scale_dtype)) {
    fail(Failure::kInvalidValue, "scale_format is '", kScaleFormats[arguments.choice(kScaleFormat)],
         "', but ", spec.scheme.spec().name, " needs floating-point scales");
  }
  if (const Tensor* scale = arguments.inputs[1]) {
    check_given_scale("scale", *scale, spec);
    if (arguments.choice<ScaleFormat>(kScaleFormat) > ScaleFormat::kFloat32)
      fail(Failure::kInvalidValue, "scale and scale_format are both given, but only one may be");
  }
  check_quantizable("x", arguments.inputs[0]->shape, spec.scheme);
}

ResultTypes infer_quantized(const Arguments& arguments) {
  return {{.shape = sizes_of(*arguments.inputs[0]), .quantized = spec_of(arguments)}};
}

// A C caller chooses the format of the scales by the dtype of the array that it passes for them.
ScaleFormat scale_format_of(const rl_quantization& quantization) {
  if (quantization.scales == nullptr) return ScaleFormat::kAuto;
  switch (quantization.scales->dtype.code) {
    case kDLUInt: return quantization.format == RL_FORMAT_NVFP4 ? ScaleFormat::kE4m3 : ScaleFormat::kUe8m0;
    case kDLFloat8_e8m0fnu: return ScaleFormat::kUe8m0;
    case kDLInt: return ScaleFormat::kUe8m0Packed;
    case kDLFloat8_e4m3fn: return ScaleFormat::kE4m3;
    case kDLBfloat: return ScaleFormat::kBfloat16;
    default:
      if (quantization.scales->dtype.bits == 16) return ScaleFormat::kFloat16;
      return quantization.power_of_two != 0 ? ScaleFormat::kUe8m0Float32 : ScaleFormat::kFloat32;
  }
}

void adapt_quantize_fields(CFields& fields) {
  const auto* quantization = fields.take<const rl_quantization*>("quantization");
  if (quantization == nullptr) fail(Failure::kInvalidType, "quantization is missing");
  fields.add("out_quantization", quantization);
  fields.add("block", Integers{quantization->block_rows, quantization->block_columns});
  fields.add("scale_format", static_cast<int>(scale_format_of(*quantization)));
}

void lower_quantized(const Arguments& arguments, Program& program) {
  const auto scale_format = arguments.choice<ScaleFormat>(kScaleFormat);
  lower_quantize(*arguments.inputs[0], *arguments.out(),
                 {scale_format == ScaleFormat::kUe8m0Float32,
                  static_cast<float>(arguments.real(kLeastMagnitude)), arguments.inputs[1]},
                 program);
}

void check_quantized(const Arguments& arguments) {
  if (arguments.inputs[0]->parts == nullptr)
    fail(Failure::kInvalidType, "q is a plain array, but must be a Quantized");
}

ResultTypes infer_plain(const Arguments& arguments) {
  return {{sizes_of(*arguments.inputs[0]), result_dtype(arguments, arguments.choice(0), Dtype::kFloat32)}};
}

void adapt_dequantize_fields(CFields& fields) {
  fields.rename("data", "q");
  fields.rename("quantization", "q_quantization");
}

void lower_plain(const Arguments& arguments, Program& program) {
  lower_dequantize(*arguments.inputs[0], *arguments.out(), program);
}

const Registered kQuantize({.name = "quantize",
                            .inputs = kPlainInput,
                            .attributes = kQuantizeAttributes,
                            .results = kQuantizedResult,
                            .check = check_plain,
                            .infer = infer_quantized,
                            .lower = lower_quantized,
                            .adapt_c_fields = adapt_quantize_fields});

const Registered kDequantize({.name = "dequantize",
                              .inputs = kQuantizedInput,
                              .attributes = kDequantizeAttributes,
                              .check = check_quantized,
                              .infer = infer_plain,
                              .lower = lower_plain,
                              .adapt_c_fields = adapt_dequantize_fields});

}  // namespace

std::optional<QuantizedSpec> optional_spec(int choice) {
  return choice == 0 ? std::nullopt : std::optional(default_spec(static_cast<Format>(choice - 1)));
}

void check_given_scale(std::string_view name, const Tensor& scale, const QuantizedSpec& spec) {
  if (std::ranges::any_of(scale.shape, [](int64_t size) { return size != 1; }))
    fail(Failure::kInvalidValue, name, " has shape ", scale.shape, ", but must have one value");
  const Scheme& scheme = spec.scheme;
  if (!is_float8(scheme.spec().values))
    fail(Failure::kInvalidValue, name, " is given, but only FP8 takes a static scale, and not ",
         scheme.spec().name);
  if (scheme.block_rows != -1 || scheme.block_columns != -1) {
    fail(Failure::kInvalidValue, name, " is given, so the block must be (-1, -1), but it is (",
         scheme.block_rows, ", ", scheme.block_columns, ')');
  }
}

void lower_quantize(const Tensor& source, const Tensor& out, const ScaleSettings& settings,
                    Program& program) {
  for_each_conversion(source, out, [&](const Conversion& conversion) {
    QuantizeProblem problem{conversion, scale_rule(conversion.quantized, settings)};
    if (settings.given != nullptr) problem.given_scale = matrix_of(*settings.given);
    if (problem.quantized.packs_rows) {
      std::swap(problem.rows, problem.columns);
      problem.plain = problem.plain.transposed();
      problem.quantized = problem.quantized.transposed();
    }
    if (problem.batch_count() == 0) return;
    if (problem.quantized.global_scale.present()) program.add(global_scale_problem(problem));
    if (problem.block_count() > 0) program.add(problem);
  });
}

void lower_dequantize(const Tensor& source, const Tensor& out, Program& program) {
  for_each_conversion(out, source,
                      [&](const Conversion& conversion) { program.add(DequantizeProblem{conversion}); });
}

}  // namespace ridgeline
