// What the roles of the Winograd kernel share: its parameters, its rings and the order of its tiles.
#pragma once

#include <cuda.h>

#include "cuda/pipeline/ring.cuh"
#include "plan/conv/hopper_winograd.h"

namespace ridgeline::gpu {

struct WinogradParams {
  CUtensorMap patch_map;
  CUtensorMap filter_map;  // A box is one block's share of a point.
  ConvProblem problem;
  Squares squares;
  FastDivisor filter_blocks;
  int steps;
  int slabs;
  int patch_side;
  int pixel_shift;  // 1 if each pixel of the patch stands for two by two.
  bool repeats_lines;
  bool whole_results;
};

struct WinogradTile {
  PixelPlace corner;
  int first_filter;
  bool is_spare;  // It only keeps its cluster's loads going.
};

// The grid is (cluster size, clusters).
template <class Visit>
RL_DEVICE void for_each_step(const WinogradParams& params, Visit&& visit) {
#pragma unroll 1
  for (auto step = static_cast<int>(blockIdx.y); step < params.steps; step += static_cast<int>(gridDim.y))
    visit(step);
}

template <int kWidth>
RL_DEVICE WinogradTile tile_at(const WinogradParams& params, int step) {
  const auto [of_squares, of_filters] = params.filter_blocks.divide(step);
  const auto square = static_cast<int>(of_squares * gridDim.x + blockIdx.x);
  return {params.squares.at(min(square, params.squares.count() - 1)), of_filters * kWidth,
          square >= params.squares.count()};
}

template <int kWidth>
struct WinogradRings {
  RL_DEVICE static Ring patches() {
    return {ptx::dynamic_shared_memory(), paired::kPatchBytes, barriers(), FastDivisor(paired::kPatchStages)};
  }
  RL_DEVICE static Ring filters() {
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
