#pragma once

#include "cpu/microkernel.h"
#include "plan/gemm/problem.h"

namespace ridgeline::cpu {

// The result's bits do not depend on `threads`, nor with `batch_invariant` on the other rows.
void gemm(const GemmProblem& problem, const Microkernel& kernel, int threads, bool batch_invariant);

}  // namespace ridgeline::cpu
