// Copies the rows that a grouped GEMM would gather, in the order in which it takes them.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "problem/gemm/problem.h"

namespace ridgeline::gpu {

// TMA must be able to address both matrices, and a row must be whole units of 16 bytes.
void launch_gather_rows(const Queue& queue, const GemmProblem& problem, const Matrix& copy, int sm_limit);

}  // namespace ridgeline::gpu
