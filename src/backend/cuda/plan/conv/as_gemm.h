// A convolution as a product whose rows are windows.
#pragma once

#include <array>

#include "backend/cuda/plan/conv/unfolding.h"

namespace ridgeline {

// The product's outer batch index is the group, and its inner one the image, unless all images make one
// matrix.
struct ConvAsGemm {
  std::array<Unfolding, 2> copies;  // Of x, and of the weight.
  // A result that lies in planes is made channels-last in the workspace, over any residual, and then turned.
  Unfolding residual_copy;
  Unfolding result_copy;
  Windows windows;  // What an implicit product reads in place of its A.
  GemmProblem product;
  size_t workspace_bytes = 0;
};

// Whether the pixels of an image's result and residual are evenly spaced, as a product's rows must be.
bool has_even_results(const ConvProblem& problem);

// Unless it is implicit, a copy writes each window out as a row.
ConvAsGemm as_gemm(const ConvProblem& problem, bool implicit, std::byte* workspace);

}  // namespace ridgeline
