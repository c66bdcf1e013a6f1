// The skeleton's parts for a dense product of unquantised operands.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mainloop.cuh"
#include "cuda/gemm/skeleton.cuh"
#include "cuda/gemm/tma_loader.cuh"

namespace ridgeline::gpu {

template <int kTile, Dtype kDtype>
struct Dense {
  using Params = GemmParams;
  using Traits = GemmTraits<kTile, kDtype>;
  using Loader = TmaLoader<Traits>;
  using SideLoader = BiasLoader<Traits>;
  using Mainloop = gpu::Mainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <int kTile, Dtype kDtype>
const void* dense_kernel() {
  return reinterpret_cast<const void*>(&hopper_gemm<Dense<kTile, kDtype>>);
}

template <int kTile>
const void* hopper_gemm_kernel(Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return dense_kernel<kTile, Dtype::kBfloat16>();
#ifndef RIDGELINE_BFLOAT16_ONLY
  if (dtype == Dtype::kFloat16) return dense_kernel<kTile, Dtype::kFloat16>();
  if constexpr (kTiles[kTile].tf32) return dense_kernel<kTile, Dtype::kFloat32>();
#endif
  return nullptr;
}

}  // namespace ridgeline::gpu
