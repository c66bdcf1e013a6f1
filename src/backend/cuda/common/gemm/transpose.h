// Transposes an MN-major FP8 operand, since wgmma takes FP8 only K-major.
#pragma once

#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/plan/gemm/tma_layout.h"

namespace ridgeline::gpu {

bool transposes_in_vectors(const Matrix& source, int64_t rows);

void launch_transpose(const Queue& queue, const Matrix& source, const Repacked& copy, int64_t rows, int64_t k,
                      int sm_limit);

}  // namespace ridgeline::gpu
