// Assembles the Hopper GEMM's kernels from the skeleton's parts, for each family of tiles, and chooses the
// types for which each tile is compiled.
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

template <class TileTag, Dtype kDtype>
struct Dense : Scheduled<GemmTraits<TileTag, kDtype, kDtype>, DenseGemmParams> {
  using Traits = typename Dense::Scheduled::Traits;
  using Loader = std::conditional_t<Traits::kGrouped, GroupedLoader<Traits>, WindowLoader<Traits>>;
  using SideLoader = BiasLoader<Traits>;
  using Mainloop = gpu::Mainloop<Traits>;
  using Epilogue = TileEpilogue<Traits>;
};

template <class TileTag, Dtype kDtype, Dtype kStoreType>
struct Scaled : Scheduled<GemmTraits<TileTag, kDtype, kStoreType>, ScaledGemmParams> {
  using Traits = typename Scaled::Scheduled::Traits;
  using SideLoader = ScaleLoader<Traits>;
  using Mainloop = ScaledMainloop<Traits>;
  using Epilogue = std::conditional_t<TileTag::kTile.role == Role::kQuantizing, QuantizingEpilogue<Traits>,
                                      TileEpilogue<Traits>>;
};

template <class TileTag, Dtype kDtype, WeightForm kForm>
struct Swapped : Scheduled<SwappedTraits<TileTag, kDtype, kForm>, SwappedGemmParams> {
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

template <class TileTag, Dtype kStoreType>
const void* kernel_storing(Dtype dtype) {
  if constexpr (!TileTag::kTile.scaled()) {
    return address_of<Dense<TileTag, kStoreType>>();
  } else {
    if constexpr (TileTag::kTile.all_types) {
      if (dtype == kStoreType) return address_of<Scaled<TileTag, kStoreType, kStoreType>>();
    }
    return address_of<Scaled<TileTag, Dtype::kFloat8E4m3, kStoreType>>();
  }
}

template <class TileTag, Dtype kDtype, WeightForm kForm = WeightForm::kFp4>
const void* swapped_kernel(WeightForm form) {
  if constexpr (has_swapped_kernel(TileTag::kTile, kDtype, kForm)) {
    if (form == kForm) return address_of<Swapped<TileTag, kDtype, kForm>>();
  }
  if constexpr (kForm == WeightForm::kFp8Transposed) {
    return nullptr;
  } else {
    return swapped_kernel<TileTag, kDtype, static_cast<WeightForm>(static_cast<int>(kForm) + 1)>(form);
  }
}

template <class TileTag, Dtype kDtype>
const void* kernel_for(const GemmShape& shape) {
  if constexpr (TileTag::kTile.swapped()) {
    return shape.dtype == kDtype ? swapped_kernel<TileTag, kDtype>(shape.weight_form) : nullptr;
  } else {
    return shape.store_type == kDtype ? kernel_storing<TileTag, kDtype>(shape.dtype) : nullptr;
  }
}

template <class TileTag>
const void* hopper_gemm_kernel(const GemmShape& shape) {
  if (const void* kernel = kernel_for<TileTag, Dtype::kBfloat16>(shape)) return kernel;
#ifndef RIDGELINE_BFLOAT16_ONLY
  if constexpr (TileTag::kTile.role != Role::kQuantizing) {
    if (const void* kernel = kernel_for<TileTag, Dtype::kFloat16>(shape)) return kernel;
  }
  if constexpr (TileTag::kTile.all_types && TileTag::kTile.family == Family::kDense)
    return kernel_for<TileTag, Dtype::kFloat32>(shape);
#endif
  if constexpr (TileTag::kTile.swapped()) return kernel_for<TileTag, Dtype::kFloat8E4m3>(shape);
  return nullptr;
}

}  // namespace ridgeline::gpu
