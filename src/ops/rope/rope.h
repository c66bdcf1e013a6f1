// The lowering of rope_and_cache, which attention_decode shares.
#pragma once

#include "dispatch/arguments.h"
#include "problem/rope/problem.h"

namespace ridgeline {

RopeProblem rope_and_cache_problem(const Arguments& arguments);

}  // namespace ridgeline
