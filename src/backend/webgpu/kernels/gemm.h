// A GemmProblem of plain arrays, of any size.
#pragma once

#include "backend/webgpu/launch/recorder.h"
#include "problem/gemm/problem.h"

namespace ridgeline::webgpu {

void run_gemm(Recorder& recorder, const GemmProblem& problem);

}  // namespace ridgeline::webgpu
