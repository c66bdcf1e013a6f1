// Which products a swapped tile can run, and how it then finds B.
#pragma once

#include "plan/gemm/problem.h"
#include "plan/gemm/tiles.h"

namespace ridgeline {

// kNone unless B can be read where it lies. A may still need repacking.
WeightForm weight_form(const GemmProblem& problem);

}  // namespace ridgeline
