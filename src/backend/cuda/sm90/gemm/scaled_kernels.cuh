// The kernels of scaled tiles.
#pragma once

#include "backend/cuda/sm90/gemm/epilogue.cuh"
#include "backend/cuda/sm90/gemm/fast_accum_mainloop.cuh"
#include "backend/cuda/sm90/gemm/kernels.cuh"
#include "backend/cuda/sm90/gemm/quantizing_epilogue.cuh"
#include "backend/cuda/sm90/gemm/scale_loader.cuh"
#include "backend/cuda/sm90/gemm/scaled_mainloop.cuh"

namespace ridgeline::gpu {

template <class TileTag, Dtype kDtype, Dtype kStoreType>
struct Scaled : Scheduled<GemmTraits<TileTag, kDtype, kStoreType>, ScaledGemmParams> {
  using Traits = typename Scaled::Scheduled::Traits;
  using SideLoader = ScaleLoader<Traits>;
  using Mainloop = std::conditional_t<Traits::kPromotes, ScaledMainloop<Traits>, FastAccumMainloop<Traits>>;
  using Epilogue =
      std::conditional_t<TileTag::kTile.quantizes, QuantizingEpilogue<Traits>, TileEpilogue<Traits>>;
};

template <class TileTag, Dtype kStoreType>
struct KernelFinder<Family::kScaled, TileTag, kStoreType> {
  static const void* find(const GemmShape& shape) {
    constexpr bool kQuantizes = TileTag::kTile.quantizes;
    if constexpr (kStoreType == Dtype::kBfloat16 || (kStoreType == Dtype::kFloat16 && !kQuantizes)) {
      if constexpr (TileTag::kTile.all_types) {
        if (shape.dtype == kStoreType) return address_of<Scaled<TileTag, kStoreType, kStoreType>>();
      }
      if (shape.store_type == kStoreType)
        return address_of<Scaled<TileTag, Dtype::kFloat8E4m3, kStoreType>>();
    }
    return nullptr;
  }
};

}  // namespace ridgeline::gpu
