#pragma once

#include "cpu/microkernel.h"
#include "plan/random/problem.h"

namespace ridgeline::cpu {

void draw(const DrawProblem& problem, const Microkernel& kernel, int threads);
void drawn_sum(const DrawnSumProblem& problem, const Microkernel& kernel, int threads);

}  // namespace ridgeline::cpu
