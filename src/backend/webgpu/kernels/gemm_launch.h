// Launches the GEMM kernels, for a matrix multiplication or for a convolution.
#pragma once

#include <functional>

#include "backend/webgpu/kernels/gemm_plan.h"
#include "backend/webgpu/launch/dispatch.h"
#include "core/epilogue.h"

namespace ridgeline::webgpu {

// All of its views can be bound.
struct Gemm {
  GemmSizes sizes;
  View a;
  View b;
  View bias;
  View residual;
  View out;
  Epilogue epilogue;  // Its own arrays are not read.
  bool a_k_major = true;
  bool b_k_major = true;
  // Vectors along K must divide this, if it is not 0. A convolution's K starts again with each group's
  // channels.
  int64_t k_period = 0;
  // The shader that says where the operands and results are, and a function that adds its parameters.
  const char* operands = nullptr;
  std::function<void(Dispatch&)> describe;
};

// A matrix multiplication of views whose axes are (outer batch, inner batch, row, column or K).
Gemm matmul_of(const View& a, const View& b, const View& bias, const View& residual, const View& out,
               const Epilogue& epilogue);

// Adds all that the operands' shader needs, with a and b read in vectors of this width.
void add_operands(Dispatch& dispatch, const Gemm& gemm, int vector_width);

// Runs the kernel that the options name, or else the best one that passes its check.
void launch_gemm(Recorder& recorder, const Gemm& gemm);

// The planned one is first.
std::vector<KernelEstimate> gemm_kernels(Recorder& recorder, const Gemm& gemm);

}  // namespace ridgeline::webgpu
