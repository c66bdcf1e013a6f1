// A convolution as a GEMM, implicit or after im2col, whose rows are the windows.
#pragma once

#include <array>

#include "backend/cuda/plan/conv/unfolding.h"

namespace ridgeline {

// The GEMM's outer batch index is the group. Its inner one is the image, unless all images make one matrix.
struct ConvAsGemm {
  std::array<Unfolding, 2> copies;  // The copies of x and of the weight.
  // An NCHW result is first computed channels-last in the workspace, over a copy of any residual, and then
  // transposed.
  Unfolding residual_copy;
  Unfolding result_copy;
  Windows windows;  // The windows that an implicit GEMM reads as its A operand.
  GemmProblem gemm;
  size_t workspace_bytes = 0;
};

// Whether the pixels of an image's result and residual are evenly spaced, as a GEMM's rows must be.
bool has_even_results(const ConvProblem& problem);

// Unless the GEMM is implicit, an im2col copy writes each window out as a row.
ConvAsGemm as_gemm(const ConvProblem& problem, bool implicit, std::byte* workspace);

}  // namespace ridgeline
