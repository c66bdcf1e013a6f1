// quantize and dequantize.
#include "ops/quantize/quantize.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "ops/axes.h"

namespace ridgeline {
namespace {

constexpr InputSpec kPlainInput[] = {{.name = "x"}};
constexpr InputSpec kQuantizedInput[] = {{.name = "q", .kind = InputKind::kOperand}};

// In the order of ScaleFormat.
constexpr std::array<std::string_view, 6> kScaleFormats = {"auto",         "float32",       "ue8m0",
                                                           "ue8m0_packed", "ue8m0_float32", "e4m3"};
constexpr std::array kScaleDtypes = {Dtype::kFloat32, Dtype::kFloat32, Dtype::kUint8,
                                     Dtype::kInt32,   Dtype::kFloat32, Dtype::kFloat8E4m3};

enum Attribute : uint8_t { kFormat, kBlockRows, kBlockColumns, kScaleFormat, kLeastMagnitude };
constexpr AttributeSpec kQuantizeAttributes[] = {{"format", kFormatNames},
                                                 {"block_rows"},
                                                 {"block_columns"},
                                                 {"scale_format", kScaleFormats},
                                                 {"least_magnitude"}};
constexpr AttributeSpec kDequantizeAttributes[] = {{"out_dtype", kOutDtypeChoices}};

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
  } else if (target.scales.dtype != Dtype::kFloat32 || settings.power_of_two) {
    rule.rounding = ScaleRounding::kUpToPowerOfTwo;
  }
  return rule;
}

// Maps each matrix's largest magnitude to the largest value under the largest block scale.
QuantizeProblem global_scale_problem(QuantizeProblem problem) {
  problem.quantized = {
      .scales = problem.quantized.global_scale, .block_rows = kWholeAxis, .block_columns = kWholeAxis};
  problem.rule = {.largest = problem.rule.largest * largest_value(Dtype::kFloat8E4m3),
                  .least_scale = ScaleRule().least_scale / problem.rule.least_scale};
  return problem;
}

ResultSpec infer_quantized(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[0];
  const auto block = [&](Attribute which) {
    // Whatever is not a size becomes one that the scheme's check refuses.
    const double size = arguments.attributes[which].number;
    return std::abs(size) <= static_cast<double>(kWholeAxis) && size == std::floor(size)
               ? static_cast<int64_t>(size)
               : 0;
  };
  QuantizedSpec spec = default_spec(static_cast<Format>(arguments.attributes[kFormat].choice));
  spec.scheme.block_rows = block(kBlockRows);
  spec.scheme.block_columns = block(kBlockColumns);
  if (const int choice = arguments.attributes[kScaleFormat].choice; choice != 0)
    spec.scale_dtype = kScaleDtypes[choice];
  spec.has_global_scale = spec.scale_dtype == Dtype::kFloat8E4m3;
  part_specs("x", x.shape, spec);
  return {x.shape, spec.scheme.spec().values, x.device, spec};
}

void lower_quantized(const Arguments& arguments, Program& program) {
  const auto scale_format = static_cast<ScaleFormat>(arguments.attributes[kScaleFormat].choice);
  lower_quantize(*arguments.inputs[0], *arguments.out,
                 {scale_format == ScaleFormat::kUe8m0Float32,
                  static_cast<float>(arguments.attributes[kLeastMagnitude].number)},
                 program);
}

ResultSpec infer_plain(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[0];
  if (q.parts == nullptr) fail(Failure::kInvalidType, "q is a plain array, but must be a Quantized");
  return {q.shape, result_dtype(arguments, arguments.attributes[0].choice, Dtype::kFloat32), q.device};
}

void lower_plain(const Arguments& arguments, Program& program) {
  for_each_conversion(*arguments.out, *arguments.inputs[0],
                      [&](const Conversion& conversion) { program.add(DequantizeProblem{conversion}); });
}

}  // namespace

std::optional<QuantizedSpec> optional_spec(int choice) {
  return choice == 0 ? std::nullopt : std::optional(default_spec(static_cast<Format>(choice - 1)));
}

void lower_quantize(const Tensor& source, const Tensor& out, const ScaleSettings& settings,
                    Program& program) {
  for_each_conversion(source, out, [&](const Conversion& conversion) {
    QuantizeProblem problem{conversion, scale_rule(conversion.quantized, settings)};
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

constinit const Operation kQuantize{"quantize", kPlainInput, kQuantizeAttributes, infer_quantized,
                                    lower_quantized};
constinit const Operation kDequantize{"dequantize", kQuantizedInput, kDequantizeAttributes, infer_plain,
                                      lower_plain};

}  // namespace ridgeline
