#pragma once

#include "cpu/microkernel.h"
#include "plan/gemm/problem.h"

namespace ridgeline::cpu {

// The result's bits depend on neither `threads` nor the other rows.
void gemm(const GemmProblem& problem, const Microkernel& kernel, int threads);

}  // namespace ridgeline::cpu
