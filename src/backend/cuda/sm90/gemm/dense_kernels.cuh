// The kernels of dense tiles.
#pragma once

#include "backend/cuda/sm90/gemm/epilogue.cuh"
#include "backend/cuda/sm90/gemm/kernels.cuh"
#include "backend/cuda/sm90/gemm/mainloop.cuh"
#include "backend/cuda/sm90/gemm/window_loader.cuh"

namespace ridgeline::gpu {

template <class TileTag, Dtype kDtype>
struct Dense : Scheduled<GemmTraits<TileTag, kDtype, kDtype>, DenseGemmParams> {
  using Traits = typename Dense::Scheduled::Traits;
  using Loader = std::conditional_t<Traits::kGrouped, GroupedLoader<Traits>, WindowLoader<Traits>>;
  using SideLoader = BiasLoader<Traits>;
  using Mainloop = gpu::Mainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <class TileTag, Dtype kDtype>
struct KernelFinder<Family::kDense, TileTag, kDtype> {
  static const void* find(const GemmShape& shape) {
    if constexpr (size_of(kDtype) == 2 || (kDtype == Dtype::kFloat32 && TileTag::kTile.all_types)) {
      if (shape.store_type == kDtype) return address_of<Dense<TileTag, kDtype>>();
    }
    return nullptr;
  }
};

}  // namespace ridgeline::gpu
