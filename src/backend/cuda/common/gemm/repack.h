// Copies an operand that TMA cannot address into a layout that it can.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline::gpu {

void launch_repack(const Queue& queue, const Matrix& source, const Repacked& copy, int64_t rows, int64_t k,
                   int sm_limit);

}  // namespace ridgeline::gpu
