#include "dispatch/schema.h"

#include <algorithm>
#include <string>

#include "core/error.h"

namespace ridgeline {

int AttributeSpec::index_of(std::string_view choice) const {
  const auto found = std::ranges::find(choices, choice);
  if (found != choices.end() && !choice.empty()) return static_cast<int>(found - choices.begin());
  std::string list;
  for (const std::string_view known : choices) {
    if (!known.empty()) list += concatenate(list.empty() ? "'" : ", '", known, "'");
  }
  fail(Failure::kInvalidValue, name, " is '", choice, "', but must be one of ", list);
}

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype usual) {
  if (out_dtype_choice > 0) return static_cast<Dtype>(out_dtype_choice - 1);
  return arguments.out != nullptr ? arguments.out->dtype : usual;
}

std::span<const Operation* const> all_operations() {
  static constexpr std::array kOperations = {&kLinear,
                                             &kMatmul,
                                             &kAddmm,
                                             &kFill,
                                             &kQuantize,
                                             &kDequantize,
                                             &kGroupedLinear,
                                             &kGroupedMatmul,
                                             &kMoe,
                                             &kAttention,
                                             &kAttentionVarlen,
                                             &kAttentionPaged,
                                             &kConv2d,
                                             &kTransformFilters,
                                             &kGroupNorm,
                                             &kLayerNorm,
                                             &kRmsNorm,
                                             &kMlp,
                                             &kSum,
                                             &kSplit,
                                             &kFoldIn,
                                             &kBits,
                                             &kUniform,
                                             &kNormal,
                                             &kBernoulli,
                                             &kNormalSum};
  return kOperations;
}

}  // namespace ridgeline
