// moe: runs each token through its experts' two layers, and takes the weighted sum of their outputs.
#include "ops/moe/moe.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

// With `hidden_factor`, the hidden values are multiplied by it and rounded to E4M3 with no scale, and x may
// be bare FP8 too. That, and the attributes that number the experts, are private to the compatibility layers.
enum Input : uint8_t {
  kX,
  kGateUp,
  kDown,
  kIds,
  kWeights,
  kGateUpBias,
  kDownBias,
  kResidual,
  kHiddenFactor,
  kHiddenScale
};
constexpr InputSpec kInputs[] = {
    {.name = "x", .kind = ArrayKind::kOperandOrBareFp8, .autocast = true},
    {.name = "w_gate_up", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "w_down", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "expert_ids", .kind = ArrayKind::kIndices},
    {.name = "expert_weights"},
    {.name = "b_gate_up", .optional = true},
    {.name = "b_down", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true},
    {.name = "hidden_factor", .optional = true},
    {.name = "hidden_scale", .optional = true}};

// The attributes begin with a layer's, without out_format. `all_experts` is 0 if every expert is here.
// `input_block` is empty for the format's own block.
enum Attribute : uint8_t { kFirstExpert = layer::kOutFormat, kAllExperts, kInputBlock };
constexpr auto kAttributes = [] {
  std::array<AttributeSpec, kInputBlock + 1> specs;
  std::copy_n(layer::kAttributes, kFirstExpert, specs.begin());
  specs[kFirstExpert] = AttributeSpec::integer("first_expert");
  specs[kAllExperts] = AttributeSpec::integer("all_experts");
  specs[kInputBlock] = AttributeSpec::integers("input_block");
  return specs;
}();

std::optional<QuantizedSpec> input_spec(const Arguments& arguments) {
  auto spec = optional_spec(arguments.choice(layer::kQuantizeInput));
  if (spec && !arguments.integers(kInputBlock).empty()) {
    const auto [rows, columns] = arguments.pair(kInputBlock);
    spec->scheme = {spec->scheme.format, rows, columns};
  }
  return spec;
}

// Whether a scale of the hidden layer depends on several rows, so that unused rows must hold zeros.
bool scales_span_rows(const Arguments& arguments) {
  const auto spec = input_spec(arguments);
  return spec && arguments.inputs[kHiddenScale] == nullptr &&
         (spec->has_global_scale || spec->scheme.block_rows != 1);
}

bool is_plain(const Tensor& tensor) { return ridgeline::is_plain(tensor.dtype); }

Dims hidden_shape(const Arguments& arguments) {
  const Tensor& ids = *arguments.inputs[kIds];
  return {ids.shape[0] * ids.shape[1], arguments.inputs[kDown]->shape[2]};
}

void check_experts(const Arguments& arguments) {
  const int64_t width = arguments.inputs[kX]->shape[1];
  const Tensor& gate_up = *arguments.inputs[kGateUp];
  const Tensor& down = *arguments.inputs[kDown];
  check_grouped_weight("w_gate_up", gate_up, width);
  check_shape("w_down", down, {gate_up.shape[0], width, layer::checked_columns(arguments, kGateUp)});
  check_grouped_bias("b_gate_up", arguments.inputs[kGateUpBias], gate_up);
  check_grouped_bias("b_down", arguments.inputs[kDownBias], down);
}

void check_routing(const Arguments& arguments) {
  const int64_t tokens = arguments.inputs[kX]->shape[0];
  const Tensor& ids = *arguments.inputs[kIds];
  if (ids.rank() != 2 || ids.shape[0] != tokens)
    fail(Failure::kInvalidValue, "expert_ids has shape ", ids.shape, ", but must be [", tokens, ", top_k]");
  if (tokens > 0 && ids.shape[1] > INT32_MAX / tokens)
    fail(Failure::kInvalidValue, "expert_ids has shape ", ids.shape,
         ", but must have fewer than 2^31 elements");
  check_shape("expert_weights", *arguments.inputs[kWeights], ids.shape);

  const int64_t experts = arguments.inputs[kDown]->shape[0];
  const int64_t first = arguments.integer(kFirstExpert);
  const int64_t all = arguments.integer(kAllExperts);
  if (first < 0 || all < 0 || all > INT32_MAX || first > (all == 0 ? 0 : all - experts)) {
    fail(Failure::kInvalidValue, "this device has ", experts, " experts from ", first,
         " on, but the layer has ", all);
  }
}

void check_types(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (const Tensor* factor = arguments.inputs[kHiddenFactor]) {
    check_broadcasts_to("hidden_factor", *factor, {1});
  } else if (!is_plain(x) && x.parts == nullptr) {
    fail(Failure::kInvalidType, "x is ", name_of(x.dtype), ", but must be a Quantized, with its scales");
  }
  if (const auto spec = input_spec(arguments)) {
    if (is_plain(x)) check_quantizable("x", x.shape, spec->scheme);
    check_quantizable("the hidden layer", hidden_shape(arguments), spec->scheme);
    if (std::abs(spec->scheme.block_rows) != 1)
      fail(Failure::kInvalidValue, "input_block covers ", spec->scheme.block_rows,
           " rows, but must cover 1 or -1");
    if (const Tensor* scale = arguments.inputs[kHiddenScale])
      check_given_scale("hidden_scale", *scale, *spec);
  } else if (arguments.inputs[kHiddenScale] != nullptr || !arguments.integers(kInputBlock).empty()) {
    fail(Failure::kInvalidValue, "a block or a scale is given for the inputs, but quantize_input is not");
  } else if (is_plain(x)) {
    check_operand_dtypes(arguments, kX, kGateUp);
    check_operand_dtypes(arguments, kX, kDown);
  }
}

Dtype usual_dtype(const Tensor& x) { return is_plain(x) ? x.dtype : Dtype::kBfloat16; }

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.rank() != 2) fail(Failure::kInvalidValue, "x has shape ", x.shape, ", but must be [tokens, H]");
  check_experts(arguments);
  check_routing(arguments);
  check_types(arguments);
  if (const Tensor* residual = arguments.inputs[kResidual])
    check_broadcasts_to("residual", *residual, x.shape);
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  return {{sizes_of(x), result_dtype(arguments, arguments.choice(layer::kOutDtype), usual_dtype(x))}};
}

Routing routing_of(const Arguments& arguments) {
  const Tensor& ids = *arguments.inputs[kIds];
  const int64_t experts = arguments.inputs[kDown]->shape[0];
  return {.tokens = ids.shape[0],
          .top_k = ids.shape[1],
          .experts = experts,
          .first_expert = arguments.integer(kFirstExpert),
          .all_experts = std::max(arguments.integer(kAllExperts), experts),
          .ids = indices_of(ids)};
}

// A slot is one of a token's top_k choices. When there are few slots they seldom share an expert, so each can
// be a group of its own, which saves the launch that sorts them.
bool can_stay_unsorted(const Arguments& arguments, const Routing& routing) {
  constexpr int64_t kMostSlots = 32;
  const bool few =
      routing.slots() <= kMostSlots && (routing.tokens == 1 || 4 * routing.slots() <= routing.experts);
  const bool ids_are_flat =
      routing.tokens == 1 || routing.ids.row_step == routing.top_k * routing.ids.column_step;
  return few && ids_are_flat && routing.first_expert == 0 && arguments.inputs[kDown]->shape[2] > 0 &&
         !scales_span_rows(arguments);
}

Groups unsorted_slots(const Routing& routing) {
  return {.layout = GroupLayout::kRowIds, .indices = routing.ids, .source_repeats = routing.top_k};
}

Groups add_sort(Routing& routing, Program& program) {
  const auto indices = [&](int64_t count) { return indices_of(program.temporary({count}, Dtype::kInt32)); };
  routing.positions = indices(routing.slots());
  const SortSlotsProblem sort{routing, indices(routing.experts + 1), indices(routing.slots())};
  program.add(sort);
  return {.layout = GroupLayout::kOffsets, .indices = sort.offsets, .sources = sort.sources};
}

// The caller's kernels ended before this call's first launch passed its PDL wait, so in later launches the
// weights are safe to load before the PDL wait.
GemmProblem with_weights_pdl_safe(const GroupedGemm& gemm, bool pdl_safe) {
  GemmProblem problem = problem_of(gemm);
  problem.b.pdl_safe |= pdl_safe;
  return problem;
}

// Returns the gate and up projections' GEMM. The caller fills in where its result goes.
GemmProblem first_gemm(const Arguments& arguments, Groups groups, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const auto spec = input_spec(arguments);
  const bool quantizes = spec && is_plain(x);
  groups.pdl_safe = quantizes;
  groups.fills_gaps = scales_span_rows(arguments);
  groups.source_rows = x.shape[0];
  const Dims shape = hidden_shape(arguments);
  Quantized parts;
  return with_weights_pdl_safe({.x = quantizes ? layer::quantized_copy(x, *spec, parts, program) : x,
                                .weight = *arguments.inputs[kGateUp],
                                .out = {.shape = shape, .strides = contiguous_strides(shape)},
                                .groups = groups,
                                .bias = arguments.inputs[kGateUpBias],
                                .activation = layer::activation_of(arguments),
                                .gate_rows = layer::gate_rows(arguments, shape[1])},
                               quantizes || groups.layout == GroupLayout::kOffsets);
}

Tensor add_into_temporary(GemmProblem gemm, Dtype dtype, Program& program) {
  Tensor result = program.temporary({gemm.m, gemm.n}, dtype);
  gemm.out = matrix_of(result);
  program.add(gemm);
  return result;
}

Tensor add_and_quantize(const GemmProblem& gemm, const QuantizedSpec& spec, const Tensor* scale,
                        Quantized& parts, Program& program) {
  Tensor result = program.temporary({gemm.m, gemm.n}, spec, parts);
  GemmProblem fused = gemm;
  fused.out = operand_of(result).values;
  fused.out_scales = operand_of(result).scales;
  if (spec.scheme == default_spec(Format::kFp8E4m3).scheme && program.quantizes_result(fused)) {
    program.add(fused);
  } else {
    lower_quantize(add_into_temporary(gemm, Dtype::kFloat32, program), result, {.given = scale}, program);
  }
  return result;
}

// Adds the first GEMM, and returns the hidden layer in the form that the second one takes.
Tensor hidden_layer(const Arguments& arguments, const Groups& groups, Quantized& parts, Program& program) {
  const Tensor& down = *arguments.inputs[kDown];
  const Dtype dtype = is_plain(down) ? down.dtype : usual_dtype(*arguments.inputs[kX]);
  if (down.shape[2] == 0) return program.temporary(hidden_shape(arguments), dtype);
  const GemmProblem gemm = first_gemm(arguments, groups, program);
  if (const Tensor* factor = arguments.inputs[kHiddenFactor]) {
    const Tensor hidden = add_into_temporary(gemm, Dtype::kFloat32, program);
    Tensor codes = program.temporary(hidden.shape, Dtype::kFloat8E4m3);
    program.add(NarrowProblem{gemm.m * gemm.n, matrix_of(*factor), hidden.data, codes.data});
    return codes;
  }
  const auto spec = input_spec(arguments);
  return spec ? add_and_quantize(gemm, *spec, arguments.inputs[kHiddenScale], parts, program)
              : add_into_temporary(gemm, dtype, program);
}

void add_gemms(const Arguments& arguments, Routing& routing, const Tensor& rows, Program& program) {
  // The CPU checks the ids as it sorts them.
  const bool sorts = program.checks_indices() || !can_stay_unsorted(arguments, routing);
  Groups groups = sorts ? add_sort(routing, program) : unsorted_slots(routing);
  // Under even routing, this device gets its share of the slots.
  groups.expected_rows = routing.slots() * routing.experts / std::max<int64_t>(routing.all_experts, 1);
  Quantized parts;
  const Tensor hidden = hidden_layer(arguments, groups, parts, program);
  program.add(with_weights_pdl_safe({.x = hidden,
                                     .weight = *arguments.inputs[kDown],
                                     .out = rows,
                                     .groups = {.layout = groups.layout,
                                                .pdl_safe = hidden.shape[1] > 0,
                                                .indices = groups.indices,
                                                .expected_rows = groups.expected_rows},
                                     .bias = arguments.inputs[kDownBias]},
                                    true));
}

std::optional<FewSlotsProblem> as_one_problem(const Arguments& arguments, const CombineProblem& combine) {
  const auto& inputs = arguments.inputs;
  const auto spec = input_spec(arguments);
  if ((spec && spec->scheme != default_spec(Format::kFp8E4m3).scheme) || !is_plain(*inputs[kX]) ||
      inputs[kHiddenFactor] != nullptr || inputs[kDown]->empty() || combine.routing.slots() == 0 ||
      !can_stay_unsorted(arguments, combine.routing))
    return std::nullopt;
  const Dims shape = hidden_shape(arguments);
  const Tensor hidden{.shape = shape, .strides = contiguous_strides(shape)};
  const GemmProblem first = problem_of({.x = *inputs[kX],
                                        .weight = *inputs[kGateUp],
                                        .out = hidden,
                                        .bias = inputs[kGateUpBias],
                                        .activation = layer::activation_of(arguments),
                                        .gate_rows = layer::gate_rows(arguments, shape[1])});
  const GemmProblem second =
      problem_of({.x = hidden, .weight = *inputs[kDown], .out = *arguments.out(), .bias = inputs[kDownBias]});
  return FewSlotsProblem{combine,    shape[1], spec.has_value(), first.a.values,      first.b,
                         first.b_up, second.b, first.epilogue,   second.epilogue.bias};
}

void lower(const Arguments& arguments, Program& program) { lower_moe(arguments, {}, program); }

const Registered kMoe({.name = "moe",
                       .inputs = kInputs,
                       .attributes = kAttributes,
                       .check = check,
                       .infer = infer,
                       .lower = lower,
                       .weight = {WeightSpec::kRowsOfK, "[experts, N, K]", 3, 3}});

}  // namespace

void lower_moe(const Arguments& arguments, const RouteProblem& route, Program& program) {
  const Tensor& out = *arguments.out();
  const Tensor* residual = arguments.inputs[kResidual];
  CombineProblem combine{.routing = routing_of(arguments),
                         .columns = out.shape[1],
                         .weights = matrix_of(*arguments.inputs[kWeights]),
                         .residual = residual != nullptr ? matrix_of(*residual) : Matrix{},
                         .out = matrix_of(out)};
  const auto problem = as_one_problem(arguments, combine);
  if (route.tokens > 0 && route.top_k > 0) {
    FewSlotsProblem routed = problem.value_or(FewSlotsProblem{});
    routed.route = route;
    if (problem && program.fuses(routed)) return program.add(routed);
    program.add(route);
  }
  if (problem && program.fuses(*problem)) return program.add(*problem);
  const Tensor rows = program.temporary({combine.routing.slots(), out.shape[1]}, out.dtype);
  if (!rows.empty()) add_gemms(arguments, combine.routing, rows, program);
  combine.rows = matrix_of(rows);
  program.add(combine);
}

}  // namespace ridgeline
