// route: chooses each token's experts, and their weights, from a router's logits.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/moe/moe.h"
#include "ops/norm/norm.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kLogits, kBias };
constexpr InputSpec kInputs[] = {{.name = "logits"}, {.name = "bias", .optional = true}};

enum Attribute : uint8_t { kTopK, kScoring, kRenormalize, kGroups, kTopGroups, kScale };

constexpr ResultSpec kResults[] = {{.name = "ids", .kind = ArrayKind::kIndices},
                                   {.name = "weights", .kind = ArrayKind::kPlain}};

void check(const Arguments& arguments) {
  const Tensor& logits = *arguments.inputs[kLogits];
  if (logits.rank() != 2 || logits.shape[1] > RouteProblem::kMostExperts)
    fail(Failure::kInvalidValue, "logits has shape ", logits.shape,
         ", but must be [tokens, experts], with at most ", RouteProblem::kMostExperts, " experts");
  const int64_t experts = logits.shape[1];
  if (const Tensor* bias = arguments.inputs[kBias]) check_shape("bias", *bias, {experts});
  const int64_t groups = checked_count("groups", arguments.integer(kGroups), 1);
  const int64_t top_groups = checked_count("top_groups", arguments.integer(kTopGroups), 1);
  if (experts % groups != 0)
    fail(Failure::kInvalidValue, "groups is ", groups, ", but must divide the ", experts, " experts");
  if (top_groups > groups)
    fail(Failure::kInvalidValue, "top_groups is ", top_groups, ", but there are only ", groups, " groups");
  if (const int64_t top_k = checked_count("top_k", arguments.integer(kTopK), 0);
      top_k > experts / groups * top_groups)
    fail(Failure::kInvalidValue, "top_k is ", top_k, ", but there are only ", experts / groups * top_groups,
         " experts to choose from");
}

ResultTypes infer(const Arguments& arguments) {
  Sizes shape = sizes_of(*arguments.inputs[kLogits], 1);
  shape.push_back(checked_count("top_k", arguments.integer(kTopK), 0));
  return {{shape, Dtype::kInt32}, {shape, Dtype::kFloat32}};
}

void lower(const Arguments& arguments, Program& program) { program.add(route_problem(arguments)); }

const Registered kRoute({.name = "route",
                         .inputs = kInputs,
                         .attributes = kRouteAttributes,
                         .results = kResults,
                         .check = check,
                         .infer = infer,
                         .lower = lower,
                         .adapt_c_fields = adapt_c_route});

}  // namespace

RouteProblem route_problem(const Arguments& arguments) {
  const Tensor& logits = *arguments.inputs[kLogits];
  return {.tokens = logits.shape[0],
          .experts = static_cast<int>(logits.shape[1]),
          .top_k = arguments.choice(kTopK),
          .groups = arguments.choice(kGroups),
          .top_groups = arguments.choice(kTopGroups),
          .is_sigmoid = arguments.choice(kScoring) == 1,
          .renormalizes = arguments.flag(kRenormalize),
          .scale = static_cast<float>(arguments.real(kScale)),
          .logits = matrix_of(logits),
          .bias = optional_matrix(arguments.inputs[kBias]),
          .ids = matrix_of(*arguments.results[0]),
          .weights = matrix_of(*arguments.results[1])};
}

// In C, an option of zero has its default.
void adapt_c_route(CFields& fields) {
  for (const std::string_view name : {"groups", "top_groups"}) {
    if (auto& count = fields.at<int64_t>(name); count == 0) count = 1;
  }
  if (auto& scale = fields.at<double>("scale"); scale == 0) scale = 1;
}

}  // namespace ridgeline
