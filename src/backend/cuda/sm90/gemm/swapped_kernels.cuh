// The kernels of swapped tiles.
#pragma once

#include "backend/cuda/sm90/gemm/kernels.cuh"
#include "backend/cuda/sm90/gemm/swapped_epilogue.cuh"
#include "backend/cuda/sm90/gemm/swapped_loader.cuh"
#include "backend/cuda/sm90/gemm/swapped_mainloop.cuh"

namespace ridgeline::gpu {

template <class TileTag, Dtype kDtype, WeightForm kForm>
struct Swapped : Scheduled<SwappedTraits<TileTag, kDtype, kForm>, SwappedGemmParams> {
  using Traits = typename Swapped::Scheduled::Traits;
  using Loader = SwappedLoader<Traits, typename Swapped::Scheduled::Loader>;
  using SideLoader = NoSideLoader;
  using Mainloop = SwappedMainloop<Traits>;
  using Epilogue = SwappedEpilogue<Traits>;
};

template <class TileTag, Dtype kDtype>
struct KernelFinder<Family::kSwapped, TileTag, kDtype> : FinderByWeightForm<Swapped, TileTag, kDtype> {};

}  // namespace ridgeline::gpu
