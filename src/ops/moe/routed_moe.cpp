// routed_moe: route and then moe, which for a few tokens share a launch.
#include <algorithm>

#include "core/error.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/gemm/layer.h"
#include "ops/moe/moe.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kX, kGateUp, kDown, kLogits, kBias, kGateUpBias, kDownBias, kResidual };
constexpr InputSpec kInputs[] = {
    {.name = "x", .autocast = true},
    {.name = "w_gate_up", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "w_down", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "logits"},
    {.name = "bias", .optional = true},
    {.name = "b_gate_up", .optional = true},
    {.name = "b_down", .optional = true},
    {.name = "residual", .optional = true, .may_be_out = true}};

// A layer's attributes, without out_format, and then route's.
constexpr int kFirstOfRoute = layer::kOutFormat;
constexpr auto kAttributes = [] {
  std::array<AttributeSpec, kFirstOfRoute + std::size(kRouteAttributes)> specs;
  std::ranges::copy(kRouteAttributes, std::copy_n(layer::kAttributes, kFirstOfRoute, specs.begin()));
  return specs;
}();

Arguments as_route(const Arguments& arguments) {
  Arguments route{&operation_named("route"), {arguments.inputs[kLogits], arguments.inputs[kBias]}};
  for (int i = kFirstOfRoute; i < arguments.attributes.size(); ++i)
    route.attributes.push_back(arguments.attributes[i]);
  return route;
}

Arguments as_moe(const Arguments& arguments, const Tensor& ids, const Tensor& weights) {
  const auto& in = arguments.inputs;
  Arguments moe{
      &operation_named("moe"),
      {in[kX], in[kGateUp], in[kDown], &ids, &weights, in[kGateUpBias], in[kDownBias], in[kResidual]},
      arguments.results};
  for (int i = 0; i < std::ssize(moe.operation->attributes); ++i)
    moe.attributes.push_back(i < kFirstOfRoute ? arguments.attributes[i] : AttributeValue{});
  return moe;
}

Dims shape_of_choices(const Arguments& arguments) {
  return {arguments.inputs[kX]->size_from_end(1), arguments.integer(kFirstOfRoute)};
}

void check(const Arguments& arguments) {
  const Arguments route = as_route(arguments);
  route.operation->check(route);
  const Tensor choices{.shape = shape_of_choices(arguments)};
  const Arguments moe = as_moe(arguments, choices, choices);
  moe.operation->check(moe);
  check_shape("logits", *arguments.inputs[kLogits], {choices.shape[0], arguments.inputs[kDown]->shape[0]});
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  return {{sizes_of(x), result_dtype(arguments, arguments.choice(layer::kOutDtype), x.dtype)}};
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor ids = program.temporary(shape_of_choices(arguments), Dtype::kInt32);
  const Tensor weights = program.temporary(ids.shape, Dtype::kFloat32);
  Arguments route = as_route(arguments);
  route.results = {&ids, &weights};
  lower_moe(as_moe(arguments, ids, weights), route_problem(route), program);
}

const Registered kRoutedMoe({.name = "routed_moe",
                             .inputs = kInputs,
                             .attributes = kAttributes,
                             .check = check,
                             .infer = infer,
                             .lower = lower,
                             .adapt_c_fields = adapt_c_route});

}  // namespace
}  // namespace ridgeline
