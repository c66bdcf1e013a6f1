// Attention on the CPU, block by block in fp32, with no matrix of scores.
#pragma once

#include "cpu/microkernel.h"
#include "plan/attention/problem.h"

namespace ridgeline::cpu {

void attention(const AttentionProblem& problem, const Microkernel& kernel, int threads);

}  // namespace ridgeline::cpu
