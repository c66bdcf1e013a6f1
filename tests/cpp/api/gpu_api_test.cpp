// The C++ API on a GPU, where the caller brings the stream and the workspace.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "array.h"
#include "ridgeline/ridgeline.hpp"

namespace {

constexpr int64_t kRows = 40;
constexpr int64_t kDepth = 33;  // Misaligns the rows, so that Hopper needs a workspace.
constexpr size_t kBytes = 1 << 20;

TEST(GpuApi, UsesTheCallersStreamAndWorkspace) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "needs a GPU";
  void* x_memory = nullptr;
  void* out_memory = nullptr;
  cudaStream_t stream = nullptr;
  ridgeline::Context context;
  for (void** memory : {&x_memory, &out_memory, &context.workspace})
    ASSERT_EQ(cudaMalloc(memory, kBytes), cudaSuccess);
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  context.device = {kDLCUDA, 0};
  context.stream = stream;

  Array x(x_memory, {kRows, kDepth}, {kDLBfloat, 16, 1}, kDLCUDA);
  x.byte_offset = 2;
  const Array out(out_memory, {kRows, kRows}, {kDLFloat, 32, 1}, kDLCUDA);
  ridgeline::fill(context, x, 2);
  if (const size_t needed = ridgeline::linear_workspace_size(context, out, x, x); needed > 0) {
    ASSERT_LE(needed, kBytes);
    context.workspace_size = needed - 1;
    EXPECT_EQ(rl_linear(&context, &out, &x, &x, nullptr), RL_INVALID_VALUE);
    context.workspace_size = needed;
  }
  ridgeline::linear(context, out, x, x);

  std::vector<float> result(kRows * kRows);
  cudaMemcpyAsync(result.data(), out_memory, result.size() * sizeof(float), cudaMemcpyDeviceToHost, stream);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_EQ(result, std::vector<float>(result.size(), 4 * kDepth));
  x.byte_offset = 1;
  EXPECT_EQ(rl_fill(&context, &x, 0), RL_INVALID_VALUE);
  for (void* memory : {x_memory, out_memory, context.workspace}) cudaFree(memory);
  cudaStreamDestroy(stream);
}

}  // namespace
