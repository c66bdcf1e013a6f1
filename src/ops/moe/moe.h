// The parts of route and moe that routed_moe puts together.
#pragma once

#include "dispatch/program.h"

namespace ridgeline {

inline constexpr std::array<std::string_view, 2> kScorings = {"softmax", "sigmoid"};
inline constexpr AttributeSpec kRouteAttributes[] = {
    AttributeSpec::integer("top_k"),      AttributeSpec::choice("scoring", kScorings),
    AttributeSpec::flag("renormalize"),   AttributeSpec::integer("groups"),
    AttributeSpec::integer("top_groups"), AttributeSpec::real("scale")};

RouteProblem route_problem(const Arguments& arguments);
void adapt_c_route(CFields& fields);

// Lowers a call of moe. If `route` has tokens, it makes that call's ids and weights.
void lower_moe(const Arguments& arguments, const RouteProblem& route, Program& program);

}  // namespace ridgeline
