// The Winograd convolution on Hopper, as backend/cuda/plan/conv/hopper_winograd.h sets it out: a persistent
// kernel with two consumer warpgroups, and one producer thread each for the input patches and the filters.
#include "backend/cuda/sm90/conv/winograd.h"

#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/sm90/conv/winograd_consumer.cuh"
#include "backend/cuda/sm90/pipeline/two_loaders.cuh"
#include "backend/cuda/sm90/pipeline/warp_roles.cuh"

namespace ridgeline::gpu {
namespace {

using namespace paired;

constexpr int kConsumerWarps = kSquareThreads / kWarpSize;
constexpr int kThreads = kSquareThreads + kWarpgroupSize;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// Loads a tile's input patches, once for each phase.
template <int kWidth>
RL_DEVICE void load_patches(const WinogradParams& params) {
  Pipeline pipeline = WinogradPipelines<kWidth>::patches();
  for_each_step(params, [&](int step) {
    const WinogradTile tile = tile_at<kWidth>(params, step);
    const int x = (tile.corner.x - params.padding_w) >> params.pixel_shift;
    const int y = (tile.corner.y - params.padding_h) >> params.pixel_shift;
#pragma unroll 1
    for (int i = 0; i < kPhases * params.atoms; ++i, pipeline.advance()) {
      const auto [frame, atom] = params.frame_atoms.divide(i < params.atoms ? i : i - params.atoms);
      const int image = tile.corner.image * params.frame_stride + frame * params.frame_dilation;
      pipeline.producer_acquire();
      fence_async_proxy();  // The consumers read a patch with ldmatrix.
      Barrier& full = pipeline.full(pipeline.stage());
      full.arrive_expecting(params.patch_side * params.patch_side * kStageKBytes);
      ptx::tma_load(pipeline.data(), params.patch_map, {atom * kAtomChannels, x, y, image}, full.word());
    }
  });
}

template <int kWidth>
RL_DEVICE void load_filters(const WinogradParams& params) {
  const int phase_stages = params.atoms * kTaps;
  Pipeline pipeline = WinogradPipelines<kWidth>::filters();
  for_each_step(params, [&](int step) {
    const WinogradTile tile = tile_at<kWidth>(params, step);
#pragma unroll 1
    for (int stage = 0; stage < kPhases * phase_stages; ++stage, pipeline.advance()) {
      const int points = params.repeats_lines && stage < phase_stages ? 1 : kPhasePoints;
      pipeline.producer_acquire();
      Barrier& full = pipeline.full(pipeline.stage());
      full.arrive_expecting(points * kWidth * kStageKBytes);
#pragma unroll 1
      for (int point = 0; point < points; ++point) {
        ptx::tma_load(pipeline.data() + point * kWidth * kStageKBytes, params.filter_map,
                      {(stage * kPhasePoints + point) * kAtomChannels, tile.first_filter}, full.word());
      }
    }
  });
}

template <Dtype kDtype, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) winograd(const __grid_constant__ WinogradParams params) {
  const WarpRoles<kConsumerWarps, kConsumerRegisters, kProducerRegisters> roles;
  roles.set_up([&]() __attribute__((always_inline)) {
    if (roles.producer == 0) {
      ptx::prefetch_tensor_map(params.patch_map);
      WinogradPipelines<kWidth>::patches().initialise(0, 1, 1, kSquareThreads);
    } else if (roles.producer == 1) {
      ptx::prefetch_tensor_map(params.filter_map);
      WinogradPipelines<kWidth>::filters().initialise(0, 1, 1, kConsumerWarps);
    }
  });
  const auto consume = [&]() __attribute__((always_inline)) {
    WinogradConsumer<kDtype, kWidth> consumer(params);
    for_each_step(params, [&](int step) __attribute__((always_inline)) { consumer.compute(step); });
  };
  const auto produce = [&]() __attribute__((always_inline)) {
    run_two_loaders(
        roles.producer, [&]() __attribute__((always_inline)) { load_patches<kWidth>(params); },
        [&]() __attribute__((always_inline)) { load_filters<kWidth>(params); });
  };
  roles.run(false, consume, produce);
}

template <Dtype kDtype, size_t kIndex = 0>
const void* kernel_for(int width) {
  if constexpr (kIndex + 1 < kWidths.size()) {
    if (width != kWidths[kIndex]) return kernel_for<kDtype, kIndex + 1>(width);
  }
  return reinterpret_cast<const void*>(&winograd<kDtype, kWidths[kIndex]>);
}

}  // namespace

void launch_winograd(const Queue& queue, const ConvProblem& problem, const Staged& staged,
                     const Config& config) {
  const Windows& windows = problem.windows;
  const Squares squares(windows);
  const auto filter_blocks = static_cast<int>(ceil_div(problem.filters, config.width));
  const auto atoms = static_cast<int>(ceil_div(windows.channels, kAtomChannels));
  WinogradParams params{.results = VectorEpilogue(problem),
                        .padding_h = static_cast<int>(windows.along_h.padding),
                        .padding_w = static_cast<int>(windows.along_w.padding),
                        .squares = squares,
                        .filter_blocks = FastDivisor(filter_blocks),
                        .steps = filter_blocks * squares.count(),
                        .atoms = atoms * static_cast<int>(windows.along_t.filter_size),
                        .frame_atoms = FastDivisor(atoms),
                        .half_atom = ends_in_half_atom(windows) ? atoms - 1 : -1,
                        .frame_stride = static_cast<int>(windows.along_t.stride),
                        .frame_dilation = static_cast<int>(windows.along_t.dilation),
                        .patch_side = staged.doubles_pixels ? kHalvedPatchSide : kPatchSide,
                        .pixel_shift = staged.doubles_pixels ? 1 : 0,
                        .repeats_lines = repeats_lines(windows)};
  encode_patch_map(params.patch_map, staged.images.windows, params.patch_side);
  const Dims shape = transformed_shape(problem.filters, windows.channels, windows.along_t.filter_size);
  encode_tensor_map(params.filter_map, staged.transformed, {shape[0], shape[1]}, {1, 1},
                    {config.width, kAtomChannels});
  launch(queue,
         windows.x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(config.width)
                                            : kernel_for<Dtype::kBfloat16>(config.width),
         {dim3(config.blocks), kThreads, Layout(config.width).total}, &params);
}

}  // namespace ridgeline::gpu
