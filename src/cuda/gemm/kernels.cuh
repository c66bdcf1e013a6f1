// The skeleton's parts for each family of tiles, and the types for which they are compiled.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mainloop.cuh"
#include "cuda/gemm/scale_loader.cuh"
#include "cuda/gemm/scaled_mainloop.cuh"
#include "cuda/gemm/skeleton.cuh"
#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <int kTile, Dtype kDtype>
struct Dense {
  using Params = GemmParams;
  using Traits = GemmTraits<kTile, kDtype, kDtype>;
  using Loader = TmaLoader<Traits>;
  using SideLoader = BiasLoader<Traits>;
  using Mainloop = gpu::Mainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <int kTile, Dtype kDtype, Dtype kStoreType>
struct Scaled {
  using Params = ScaledGemmParams;
  using Traits = GemmTraits<kTile, kDtype, kStoreType>;
  using Loader = TmaLoader<Traits>;
  using SideLoader = ScaleLoader<Traits>;
  using Mainloop = ScaledMainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <class Kernel>
const void* address_of() {
  return reinterpret_cast<const void*>(&hopper_gemm<Kernel>);
}

template <int kTile, Dtype kStoreType>
const void* kernel_storing(Dtype dtype) {
  if constexpr (!kTiles[kTile].scaled()) {
    return address_of<Dense<kTile, kStoreType>>();
  } else {
    if constexpr (kTiles[kTile].all_types) {
      if (dtype == kStoreType) return address_of<Scaled<kTile, kStoreType, kStoreType>>();
    }
    return address_of<Scaled<kTile, Dtype::kFloat8E4m3, kStoreType>>();
  }
}

template <int kTile>
const void* hopper_gemm_kernel(Dtype dtype, Dtype store_type) {
  if (store_type == Dtype::kBfloat16) return kernel_storing<kTile, Dtype::kBfloat16>(dtype);
#ifndef RIDGELINE_BFLOAT16_ONLY
  if (store_type == Dtype::kFloat16) return kernel_storing<kTile, Dtype::kFloat16>(dtype);
  if constexpr (kTiles[kTile].all_types && !kTiles[kTile].scaled())
    return kernel_storing<kTile, Dtype::kFloat32>(dtype);
#endif
  return nullptr;
}

}  // namespace ridgeline::gpu
