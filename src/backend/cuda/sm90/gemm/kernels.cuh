// What the families of the Hopper GEMM's tiles share. Each family has a header that assembles its kernels
// from the skeleton's parts, and chooses the types for which a tile is compiled.
#pragma once

#include <type_traits>

#include "backend/cuda/sm90/gemm/dense_work.cuh"
#include "backend/cuda/sm90/gemm/grouped_loader.cuh"
#include "backend/cuda/sm90/gemm/grouped_work.cuh"
#include "backend/cuda/sm90/gemm/skeleton.cuh"

namespace ridgeline::gpu {

// The parts that depend on whether a tile is grouped.
template <class TileTraits, class FamilyParams>
struct Scheduled {
  using Traits = TileTraits;
  using Params = std::conditional_t<Traits::kGrouped, WithGroups<FamilyParams>, FamilyParams>;
  using Work = std::conditional_t<Traits::kGrouped, GroupedWork<Traits>, DenseWork>;
  using Loader = std::conditional_t<Traits::kGrouped, GroupedLoader<Traits>, TmaLoader<Traits>>;
};

template <class Kernel>
const void* address_of() {
  return reinterpret_cast<const void*>(&hopper_gemm<Kernel>);
}

// `find(shape)` returns the tile's kernel if the shape has that type, and otherwise null.
template <Family kFamily, class TileTag, Dtype kDtype>
struct KernelFinder;

template <template <class, Dtype, WeightForm> class Kernel, class TileTag, Dtype kDtype>
struct FinderByWeightForm {
  template <WeightForm kForm = WeightForm::kFp4>
  static const void* find(const GemmShape& shape) {
    if constexpr (kDtype != Dtype::kFloat32 && has_swapped_kernel(TileTag::kTile, kDtype, kForm)) {
      if (shape.dtype == kDtype && shape.weight_form == kForm)
        return address_of<Kernel<TileTag, kDtype, kForm>>();
    }
    if constexpr (kForm == WeightForm::kPlain) {
      return nullptr;
    } else {
      return find<static_cast<WeightForm>(static_cast<int>(kForm) + 1)>(shape);
    }
  }
};

template <class TileTag>
const void* hopper_gemm_kernel(const GemmShape& shape) {
  constexpr Family kFamily = TileTag::kTile.family;
  if (const void* kernel = KernelFinder<kFamily, TileTag, Dtype::kBfloat16>::find(shape)) return kernel;
#ifndef RIDGELINE_BFLOAT16_ONLY
  if (const void* kernel = KernelFinder<kFamily, TileTag, Dtype::kFloat16>::find(shape)) return kernel;
  if (const void* kernel = KernelFinder<kFamily, TileTag, Dtype::kFloat32>::find(shape)) return kernel;
#endif
  return KernelFinder<kFamily, TileTag, Dtype::kFloat8E4m3>::find(shape);
}

}  // namespace ridgeline::gpu
