// Copies an operand that TMA cannot address into a layout that it can.
#pragma once

#include "cuda/runtime/launch.h"
#include "plan/gemm/tma_layout.h"

namespace ridgeline::gpu {

void launch_repack(const Queue& queue, const Matrix& source, const Repacked& copy, int64_t rows, int64_t k,
                   int sm_limit);

}  // namespace ridgeline::gpu
