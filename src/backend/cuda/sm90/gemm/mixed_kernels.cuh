// The kernels of mixed tiles.
#pragma once

#include "backend/cuda/sm90/gemm/fitted_mainloop.cuh"
#include "backend/cuda/sm90/gemm/kernels.cuh"
#include "backend/cuda/sm90/gemm/mixed_fp8_mainloop.cuh"
#include "backend/cuda/sm90/gemm/mixed_loader.cuh"
#include "backend/cuda/sm90/gemm/mixed_mainloop.cuh"
#include "backend/cuda/sm90/gemm/swapped_epilogue.cuh"
#include "backend/cuda/sm90/gemm/transposing_epilogue.cuh"

namespace ridgeline::gpu {

template <class TileTag, Dtype kDtype, WeightForm kForm>
struct Mixed : Scheduled<SwappedTraits<TileTag, kDtype, kForm>, MixedGemmParams> {
  using Traits = typename Mixed::Scheduled::Traits;
  using Loader = MixedLoader<Traits, typename Mixed::Scheduled::Loader>;
  using SideLoader = WeightScaleLoader<Traits>;
  using Mainloop = std::conditional_t<is_float8(kDtype), MixedFp8Mainloop<Traits>, MixedMainloop<Traits>>;
  using Epilogue =
      std::conditional_t<TileTag::kTile.tall(), TransposingEpilogue<Traits>, SwappedEpilogue<Traits>>;
};

template <class TileTag, Dtype kDtype>
struct Mixed<TileTag, kDtype, WeightForm::kPlain>
    : Scheduled<SwappedTraits<TileTag, kDtype, WeightForm::kPlain>, MixedGemmParams> {
  using SideLoader = NoSideLoader;
  using Mainloop = FittedMainloop<typename Mixed::Scheduled::Traits>;
  using Epilogue = TransposingEpilogue<typename Mixed::Scheduled::Traits>;
};

template <class TileTag, Dtype kDtype>
struct KernelFinder<Family::kMixed, TileTag, kDtype> : FinderByWeightForm<Mixed, TileTag, kDtype> {};

}  // namespace ridgeline::gpu
