// What the roles of the Winograd kernel share: its parameters, its pipelines and the order of its tiles.
#pragma once

#include <cuda.h>

#include "backend/cuda/common/conv/vector_epilogue.cuh"
#include "backend/cuda/plan/conv/hopper_winograd.h"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"

namespace ridgeline::gpu {

struct WinogradParams {
  CUtensorMap patch_map;
  CUtensorMap filter_map;
  VectorEpilogue results;
  int padding_h;
  int padding_w;
  Squares squares;
  FastDivisor filter_blocks;
  int steps;
  int atoms;  // Of all the filter's frames.
  FastDivisor frame_atoms;
  int half_atom;  // The one in each frame whose second half has no channels, or -1.
  int frame_stride;
  int frame_dilation;
  int patch_side;
  int pixel_shift;  // This is 1 if each pixel of the patch is upsampled to two by two, and otherwise 0.
  bool repeats_lines;
};

struct WinogradTile {
  PixelPlace corner;
  int first_filter;
};

template <class Visit>
RL_DEVICE void for_each_step(const WinogradParams& params, Visit&& visit) {
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.x); step < params.steps; step += static_cast<int>(gridDim.x))
    visit(step);
}

template <int kWidth>
RL_DEVICE WinogradTile tile_at(const WinogradParams& params, int step) {
  const auto [square, of_filters] = params.filter_blocks.divide(step);
  return {params.squares.at(square), of_filters * kWidth};
}

template <int kWidth>
struct WinogradPipelines {
  RL_DEVICE static Pipeline patches() {
    return {ptx::dynamic_shared_memory(), paired::kPatchBytes, barriers(), FastDivisor(paired::kPatchStages)};
  }
  RL_DEVICE static Pipeline filters() {
    constexpr paired::Layout kLayout(kWidth);
    constexpr FastDivisor kStages(kLayout.stages);
    return {ptx::dynamic_shared_memory() + paired::Layout::kFilters, kLayout.stage_bytes,
            barriers() + 2 * paired::kPatchStages, kStages};
  }

 private:
  RL_DEVICE static Barrier* barriers() {
    return reinterpret_cast<Barrier*>(ptx::dynamic_shared_memory() + paired::Layout(kWidth).barriers);
  }
};

}  // namespace ridgeline::gpu
