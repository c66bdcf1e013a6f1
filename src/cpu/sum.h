#pragma once

#include "cpu/microkernel.h"
#include "plan/sum/problem.h"

namespace ridgeline::cpu {

void sum(const SumProblem& problem, const Microkernel& kernel, int threads);

}  // namespace ridgeline::cpu
