// The fallback convolution: an implicit GEMM without tensor cores, for any shape on any GPU.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/gemm/panels.cuh"
#include "backend/cuda/common/ptx/execution.cuh"

namespace ridgeline::gpu {
namespace {

using namespace panels;

struct FallbackParams {
  ConvProblem problem;
  FastDivisor channels;
  FastDivisor filter_size_w;
  FastDivisor filter_size_h;
  int64_t row_tiles;
  int64_t column_tiles;
};

// Loads a thread's share of a panel. `address_of(row, filter y, filter x, channel)` returns null for a zero.
template <class AddressOf>
RL_DEVICE void fetch(const FallbackParams& params, const PanelShare& share, int64_t first_k, int rows,
                     uint32_t (&bits)[kLoadsPerThread], AddressOf&& address_of) {
  const Windows& windows = params.problem.windows;
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    const int64_t k = first_k + share.k + i * share.k_step;
    const int row = share.row + i * share.row_step;
    bits[i] = 0;
    if (k >= windows.gemm_k() || row >= rows) continue;
    const auto [filter_pos, channel] = params.channels.divide(static_cast<int>(k));
    const auto [along_h, along_w] = params.filter_size_w.divide(filter_pos);
    if (const std::byte* address = address_of(row, along_h, along_w, channel))
      bits[i] = load_bits(address, windows.x.dtype);
  }
}

RL_DEVICE void compute_tile(const FallbackParams& params, int64_t group, int64_t first_window,
                            int64_t first_filter) {
  __shared__ __align__(16) Panel a_panel;
  __shared__ __align__(16) Panel b_panel;
  __shared__ Windows::Place places[kSide];
  const ConvProblem& problem = params.problem;
  const Windows& windows = problem.windows;
  const auto rows = static_cast<int>(smaller<int64_t>(kSide, windows.count() - first_window));
  const auto columns = static_cast<int>(smaller<int64_t>(kSide, problem.filters - first_filter));
  first_filter += group * problem.filters;
  __syncthreads();
  if (threadIdx.x < kSide) places[threadIdx.x] = windows.place_of(first_window + threadIdx.x);
  __syncthreads();

  const PanelShare a_share = share_of(windows.x);
  const PanelShare b_share = share_of({});
  uint32_t a_bits[kLoadsPerThread];
  uint32_t b_bits[kLoadsPerThread];
  const int own_row = static_cast<int>(threadIdx.x) / kThreadsPerSide * kPerThread;
  const int own_column = static_cast<int>(threadIdx.x) % kThreadsPerSide * kPerThread;
  float acc[kPerThread][kPerThread] = {};
  // Each iteration multiplies the panels that the one before fetched.
  for (int64_t first_k = 0;; first_k += kDepth) {
    fetch(params, a_share, first_k, rows, a_bits, [&](int row, int along_h, int along_w, int channel) {
      const Windows::Place& place = places[row];
      const auto [frame, in_frame] = params.filter_size_h.divide(along_h);
      return windows.address(windows.along_t.image(place.image, frame),
                             windows.along_h.position(place.y, in_frame),
                             windows.along_w.position(place.x, along_w), group * windows.channels + channel);
    });
    fetch(params, b_share, first_k, columns, b_bits, [&](int row, int along_h, int along_w, int channel) {
      return problem.weight.address({first_filter + row, along_h}, along_w, channel);
    });
    if (first_k > 0) multiply(a_panel, b_panel, own_row, own_column, acc);
    if (first_k >= windows.gemm_k()) break;
    __syncthreads();
    publish(a_share, a_bits, windows.x.dtype, a_panel);
    publish(b_share, b_bits, windows.x.dtype, b_panel);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kPerThread * kPerThread; ++i) {
    const int row = own_row + i / kPerThread;
    const int column = own_column + i % kPerThread;
    if (row >= rows || column >= columns) continue;
    const auto [image, y, x] = places[row];
    const int64_t filter = first_filter + column;
    problem.out.store({image, y}, x, filter,
                      problem.epilogue.apply({image, y}, x, filter, acc[i / kPerThread][i % kPerThread], 0));
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    fallback_conv(const __grid_constant__ FallbackParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t per_group = params.row_tiles * params.column_tiles;
  for (int64_t tile = blockIdx.x; tile < per_group * params.problem.windows.groups; tile += gridDim.x)
    compute_tile(params, tile / per_group, tile % per_group / params.column_tiles * kSide,
                 tile % params.column_tiles * kSide);
}

}  // namespace

void launch_conv_fallback(const Queue& queue, const ConvProblem& problem, int sm_limit) {
  const Windows& windows = problem.windows;
  const FallbackParams params{problem,
                              FastDivisor(static_cast<int>(windows.channels)),
                              FastDivisor(static_cast<int>(windows.along_w.filter_size)),
                              FastDivisor(static_cast<int>(windows.along_h.filter_size)),
                              ceil_div(windows.count(), kSide),
                              ceil_div(problem.filters, kSide)};
  launch(
      queue, reinterpret_cast<const void*>(&fallback_conv),
      {looping_grid(params.row_tiles * params.column_tiles * windows.groups, queue.gpu, sm_limit), kThreads},
      &params);
}

}  // namespace ridgeline::gpu
