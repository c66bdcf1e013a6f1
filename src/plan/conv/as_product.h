// A convolution as a product whose rows are windows.
#pragma once

#include <array>

#include "plan/conv/unfolding.h"

namespace ridgeline {

// The product's outer batch index is the group, and its inner one the image, unless all images make one
// matrix.
struct ConvAsProduct {
  std::array<Unfolding, 2> copies;  // Of x, and of the weight.
  Windows windows;                  // What an implicit product reads in place of its A.
  GemmProblem product;
};

// Whether the pixels of an image's result and residual are evenly spaced, as a product's rows must be.
bool has_even_results(const ConvProblem& problem);

// Unless it is implicit, a copy writes each window out as a row.
ConvAsProduct as_product(const ConvProblem& problem, bool implicit, std::byte* workspace);

}  // namespace ridgeline
