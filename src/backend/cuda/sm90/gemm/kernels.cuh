// The skeleton's parts for each family of tiles, and the types for which they are compiled.
#pragma once

#include <type_traits>

#include "backend/cuda/sm90/gemm/dense_work.cuh"
#include "backend/cuda/sm90/gemm/epilogue.cuh"
#include "backend/cuda/sm90/gemm/grouped_loader.cuh"
#include "backend/cuda/sm90/gemm/grouped_work.cuh"
#include "backend/cuda/sm90/gemm/mainloop.cuh"
#include "backend/cuda/sm90/gemm/quantizing_epilogue.cuh"
#include "backend/cuda/sm90/gemm/scale_loader.cuh"
#include "backend/cuda/sm90/gemm/scaled_mainloop.cuh"
#include "backend/cuda/sm90/gemm/skeleton.cuh"
#include "backend/cuda/sm90/gemm/swapped_epilogue.cuh"
#include "backend/cuda/sm90/gemm/swapped_loader.cuh"
#include "backend/cuda/sm90/gemm/swapped_mainloop.cuh"
#include "backend/cuda/sm90/gemm/window_loader.cuh"

namespace ridgeline::gpu {

// The parts that depend on whether a tile is grouped.
template <class TileTraits, class FamilyParams>
struct Scheduled {
  using Traits = TileTraits;
  using Params = std::conditional_t<Traits::kGrouped, WithGroups<FamilyParams>, FamilyParams>;
  using Work = std::conditional_t<Traits::kGrouped, GroupedWork<Traits>, DenseWork>;
  using Loader = std::conditional_t<Traits::kGrouped, GroupedLoader<Traits>, TmaLoader<Traits>>;
};

template <int kTile, Dtype kDtype>
struct Dense : Scheduled<GemmTraits<kTile, kDtype, kDtype>, DenseGemmParams> {
  using Traits = typename Dense::Scheduled::Traits;
  using Loader = std::conditional_t<Traits::kGrouped, GroupedLoader<Traits>, WindowLoader<Traits>>;
  using SideLoader = BiasLoader<Traits>;
  using Mainloop = gpu::Mainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <int kTile, Dtype kDtype, Dtype kStoreType>
struct Scaled : Scheduled<GemmTraits<kTile, kDtype, kStoreType>, ScaledGemmParams> {
  using Traits = typename Scaled::Scheduled::Traits;
  using SideLoader = ScaleLoader<Traits>;
  using Mainloop = ScaledMainloop<Traits>;
  using Epilogue = std::conditional_t<kTiles[kTile].role == Role::kQuantizing, QuantizingEpilogue<Traits>,
                                      TileEpilogue<Traits>>;
};

template <int kTile, Dtype kDtype, WeightForm kForm>
struct Swapped : Scheduled<SwappedTraits<kTile, kDtype, kForm>, SwappedGemmParams> {
  using Traits = typename Swapped::Scheduled::Traits;
  using Loader = SwappedLoader<Traits, typename Swapped::Scheduled::Loader>;
  using SideLoader = NoSideLoader;
  using Mainloop = SwappedMainloop<Traits>;
  using Epilogue = SwappedEpilogue<Traits>;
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

template <int kTile, Dtype kDtype, WeightForm kForm = WeightForm::kFp4>
const void* swapped_kernel(WeightForm form) {
  if constexpr (has_swapped_kernel(kTiles[kTile], kDtype, kForm)) {
    if (form == kForm) return address_of<Swapped<kTile, kDtype, kForm>>();
  }
  if constexpr (kForm == WeightForm::kFp8Transposed) {
    return nullptr;
  } else {
    return swapped_kernel<kTile, kDtype, static_cast<WeightForm>(static_cast<int>(kForm) + 1)>(form);
  }
}

template <int kTile, Dtype kDtype>
const void* kernel_for(const GemmShape& shape) {
  if constexpr (kTiles[kTile].swapped()) {
    return shape.dtype == kDtype ? swapped_kernel<kTile, kDtype>(shape.weight_form) : nullptr;
  } else {
    return shape.store_type == kDtype ? kernel_storing<kTile, kDtype>(shape.dtype) : nullptr;
  }
}

template <int kTile>
const void* hopper_gemm_kernel(const GemmShape& shape) {
  if (const void* kernel = kernel_for<kTile, Dtype::kBfloat16>(shape)) return kernel;
#ifndef RIDGELINE_BFLOAT16_ONLY
  if constexpr (kTiles[kTile].role != Role::kQuantizing) {
    if (const void* kernel = kernel_for<kTile, Dtype::kFloat16>(shape)) return kernel;
  }
  if constexpr (kTiles[kTile].all_types && kTiles[kTile].family == Family::kDense)
    return kernel_for<kTile, Dtype::kFloat32>(shape);
#endif
  if constexpr (kTiles[kTile].swapped()) return kernel_for<kTile, Dtype::kFloat8E4m3>(shape);
  return nullptr;
}

}  // namespace ridgeline::gpu
