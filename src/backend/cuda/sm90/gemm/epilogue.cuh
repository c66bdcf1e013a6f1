// The epilogue of dense and scaled tiles. It takes a consumer warp from its accumulators to the stored
// result, as core/epilogue.h defines it.
#pragma once

#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/gemm/plain_writer.cuh"
#include "backend/cuda/sm90/gemm/split_k.cuh"
#include "backend/cuda/sm90/gemm/strided_writer.cuh"
#include "backend/cuda/sm90/gemm/subtile_writer.cuh"
#include "backend/cuda/sm90/gemm/tile_bias.cuh"

namespace ridgeline::gpu {

template <class Traits>
class TileEpilogue {
 public:
  RL_DEVICE TileEpilogue(const GemmParams& params, const ConsumerWarp& warp, ClusterPosition position,
                         std::byte* shared)
      : params_(params),
        warp_(warp),
        bias_(params, warp, shared),
        slots_(params, warp, shared),
        plain_writer_(warp, slots_),
        subtile_writer_(params, warp, slots_, barriers(params, warp.index, shared)),
        split_(params, warp, position, shared, barriers(params, warp.index, shared)[Traits::kStoreSlots]) {}

  // Called by one thread of each consumer warp.
  RL_DEVICE static void initialise_barriers(const GemmParams& params, int warp, std::byte* shared) {
    if (Traits::kAllowsSplit && params.scheduler.cluster().splits > 1)
      barriers(params, warp, shared)[Traits::kStoreSlots].initialise(1);
    if (!params.epilogue.residual.present()) return;
#pragma unroll
    for (int slot = 0; slot < Traits::kStoreSlots; ++slot) barriers(params, warp, shared)[slot].initialise(1);
  }

  RL_DEVICE static void prefetch_maps(const GemmParams& params) {
    if (!params.tma_store) return;
    ptx::prefetch_tensor_map(params.out_map);
    if (params.epilogue.residual.present()) ptx::prefetch_tensor_map(params.residual_map);
  }

  RL_DEVICE void skip() { bias_.skip(); }
  RL_DEVICE void sit_out() { bias_.sit_out(); }

  // Deferred stores, and the residual's loads, are spread over the mainloop: loading all of a wave's residual
  // at once would hold up its operands.
  RL_DEVICE int deferred_store_count() const {
    if (plain_writer_.holding()) return 1;
    return uses_tma() && params_.epilogue.residual.present() && owns_rows() ? Parts::kCount : 0;
  }

  RL_DEVICE void run_deferred_store(const WorkItem& work, int deferred_store) {
    if constexpr (Traits::kAllowsTmaStore) {
      if (plain_writer_.holding()) {
        plain_writer_.send_held();
      } else {
        subtile_writer_.request_residual(work, deferred_store);
      }
    }
  }

  RL_DEVICE void during_last_stage() { bias_.acquire(); }

  RL_DEVICE void after_mainloop(const WorkItem& work, typename Traits::Accumulators& acc) {
    bool has_results = warp_.row < work.valid_rows && work.valid_columns > 0;
    if constexpr (Traits::kAllowsTmaStore && Traits::kPromotes) {
      // The commonest case has code of its own, since each jump over another case's code misses the
      // instruction cache.
      if (has_results && params_.only_rounds) [[likely]]
        return plain_writer_.write(work, acc);
    }
    if (has_results && is_split()) has_results = split_.gather(acc);
    if (!has_results) return bias_.release();
    bias_.apply(work, acc);
    bias_.release();
    if constexpr (Traits::kAllowsTmaStore) {
      if (params_.plain_store) [[likely]]
        return plain_writer_.write(work, acc);
    }
    // This is a loop because unrolled code runs at the speed of instruction fetch, which is half that of the
    // arithmetic.
#pragma unroll 1
    for (int subtile = 0; subtile < Parts::kCount; ++subtile) finish_subtile(work, subtile, acc);
    plain_writer_.forget();
  }

  // Shared memory must outlive the stores that read it.
  RL_DEVICE void before_exit() {
    if constexpr (Traits::kAllowsTmaStore) {
      if (plain_writer_.holding()) plain_writer_.send_held();
      slots_.template wait_for_stores<0>();
    }
    if (is_split()) split_.before_exit();
  }

 private:
  using Parts = Subtiles<Traits>;

  RL_DEVICE static Barrier* barriers(const GemmParams& params, int warp, std::byte* shared) {
    return reinterpret_cast<Barrier*>(shared + params.layout.warp_barriers) +
           warp * (Traits::kStoreSlots + 1);
  }

  RL_DEVICE bool uses_tma() const { return Traits::kAllowsTmaStore && params_.tma_store; }
  RL_DEVICE bool is_split() const { return Traits::kAllowsSplit && params_.scheduler.cluster().splits > 1; }
  RL_DEVICE bool owns_rows() const { return !is_split() || split_.owns_rows(); }

  RL_DEVICE void finish_subtile(const WorkItem& work, int subtile, const typename Traits::Accumulators& acc) {
    const SubtilePlace place = Parts::place(work, warp_, subtile);
    // Registers that may be left undefined stay alive through the mainloop, where a scaled tile needs them.
    typename Parts::Values values = {};
    if constexpr (!Traits::kPromotes) ptx::discard_registers(values);
    if (place.inside()) activate(subtile, acc, values);
    if constexpr (Traits::kGrouped && Traits::kScaled) {
      if (params_.stores_float_pairs)
        return write_float_pairs<Traits>(params_.out, work.batch(), place, warp_.lane, values);
    }
    if constexpr (Traits::kAllowsTmaStore) {
      if (uses_tma()) return subtile_writer_.write(work, subtile, place, values);
    }
    if (place.inside())
      write_strided<Traits>(params_, work.batch(), place, slots_.box(0, 0), warp_.lane, values);
  }

  // In a gated tile, the left half of the accumulators is the gate and the right half is the up projection.
  RL_DEVICE void activate(int subtile, const typename Traits::Accumulators& acc,
                          typename Parts::Values& values) const {
    const Activation& activation = params_.epilogue.activation;
    Parts::template visit<0>(acc, subtile, [&](int i, float sum) { values[i] = sum; });
    visit_activation<ptx::FastMath>(activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
    if (Traits::kAllowsGate && activation.gated()) {
      Parts::template visit<Traits::kColumns / 2>(
          acc, subtile, [&](int i, float up) { values[i] *= gate_factor<ptx::FastMath>(up, activation); });
    }
  }

  const GemmParams& params_;
  const ConsumerWarp& warp_;
  TileBias<Traits> bias_;
  const StoreSlots<Traits> slots_;
  PlainWriter<Traits> plain_writer_;
  SubtileWriter<Traits> subtile_writer_;
  SplitKReduction<Traits> split_;
};

}  // namespace ridgeline::gpu
