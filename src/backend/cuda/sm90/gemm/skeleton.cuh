// The Hopper GEMM: a persistent, warp-specialised kernel that every tensor-core GEMM is an instance of. It
// owns the roles and their hand-offs; what is loaded, multiplied and written belongs to its parts:
//
//   Work        yields work items
//   Loader      fills the pipeline for a work item, with one thread or warp for each operand
//   SideLoader  is a whole warp, which loads a work item's scales and bias
//   Mainloop    multiplies the pipeline's stages into accumulators
//   Epilogue    writes the result from the accumulators
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/plan/gemm/scheduler.h"
#include "backend/cuda/sm90/gemm/params.h"
#include "backend/cuda/sm90/gemm/traits.cuh"
#include "backend/cuda/sm90/pipeline/pipeline.cuh"
#include "backend/cuda/sm90/pipeline/warp_roles.cuh"

namespace ridgeline::gpu {

struct NoSideLoader {
  RL_DEVICE NoSideLoader(const GemmParams& /*params*/, std::byte* /*shared*/) {}
  RL_DEVICE static bool needed(const GemmParams& /*params*/) { return false; }
  RL_DEVICE static void initialise_barriers() {}
  template <class Work>
  RL_DEVICE static void serve(Work& /*items*/) {}
};

template <class Kernel, bool kWholeWarp>
RL_DEVICE void produce(const typename Kernel::Params& params, int producer, ClusterPosition position,
                       Pipeline pipeline) {
  typename Kernel::Loader loader(params, producer, position, pipeline);
  typename Kernel::Work items(params, position, pipeline.first_stage());
  items.template for_each<kWholeWarp>([&](const WorkItem& work, bool /*last*/) {
    // The PDL wait comes as late as possible. After the first tile it returns at once.
    if (!params.loads[producer].pdl_safe) {
      ptx::wait_for_previous_kernel();
      ptx::allow_next_kernel();
    }
    if constexpr (kWholeWarp) {
      loader.load_a_by_warp(work);
    } else {
      loader.load(work);
    }
  });
  if (producer == 0 && params.scheduler.cluster().tiles() > 1) loader.drain();
  loader.before_exit();
}

template <class Kernel>
RL_DEVICE void consume(const typename Kernel::Params& params, int warp_index, ClusterPosition position,
                       Pipeline pipeline, std::byte* shared) {
  using Traits = typename Kernel::Traits;
  constexpr int kWarpsPerConsumer = kWarpgroupSize / kWarpSize;
  constexpr int kFirstPingPongBarrier = 1;  // Barrier 0 is __syncthreads.
  constexpr bool kSitsOut = Traits::kGrouped && Traits::kConsumerRows > 0;
  const int consumer = warp_index / kWarpsPerConsumer;
  const int consumer_row = Traits::kPingPong ? 0 : consumer * Traits::kConsumerRows;
  const ConsumerWarp warp{.index = warp_index,
                          .lane = ptx::lane_index(),
                          .consumer_row = consumer_row,
                          .row = consumer_row + warp_index % kWarpsPerConsumer * kWarpRows};
  typename Kernel::Mainloop mainloop(params, warp, position, pipeline);
  typename Kernel::Epilogue epilogue(params, warp, position, shared);

  int tiles_seen = 0;
  typename Kernel::Work items(params, position, shared);
  const auto sit_out = [&]([[maybe_unused]] const auto& work) __attribute__((always_inline)) {
    if constexpr (kSitsOut) {
      mainloop.sit_out(work);
      epilogue.sit_out();
    }
  };
  if constexpr (kSitsOut) items.drop_wrong_guess(sit_out);
  // Without always_inline, nvcc makes a function of the largest of these lambdas, and wgmma cannot cross a
  // call.
  items.template for_each<true>([&](const WorkItem& work, bool last) __attribute__((always_inline)) {
    // A consumer with no rows skips the arithmetic, so a tile is only as tall as its group needs, to the
    // nearest consumer.
    if (kSitsOut && (consumer_row >= work.valid_rows || work.valid_columns <= 0)) return sit_out(work);
    if constexpr (Traits::kPingPong) {
      const int tile = tiles_seen++;
      if (tile % 2 != consumer) {
        mainloop.skip(work);
        epilogue.skip();
        return;
      }
      // The ping-pong barrier keeps the tensor cores on one tile. It also keeps a consumer from running a lap
      // ahead of the operands' pipeline or the bias's, where a barrier's parity would mislead it.
      if (tile > 0) ptx::named_barrier_sync(kFirstPingPongBarrier + consumer, 2 * kWarpgroupSize);
    }
    // A full stage shows that a producer has passed the PDL wait. To touch global memory before that, a
    // consumer must do the wait itself.
    typename Traits::Accumulators acc;
    mainloop.multiply(
        work, acc, epilogue.deferred_store_count(),
        [&](int deferred_store) { epilogue.run_deferred_store(items.recalled(work), deferred_store); },
        [&] {
          epilogue.during_last_stage();
          if (Traits::kPingPong && !last)
            ptx::named_barrier_arrive(kFirstPingPongBarrier + (consumer ^ 1), 2 * kWarpgroupSize);
        });
    epilogue.after_mainloop(items.recalled(work), acc);
  });
  epilogue.before_exit();
  items.finish(warp);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Traits::kThreads, Kernel::Traits::kBlocksPerSm)
    hopper_gemm(const __grid_constant__ typename Kernel::Params params) {
  using Traits = typename Kernel::Traits;
  using Loader = typename Kernel::Loader;
  using SideLoader = typename Kernel::SideLoader;
  static_assert(Loader::kProducers + 1 == kProducerWarps);
  std::byte* const shared = ptx::dynamic_shared_memory();

  const WarpRoles<Traits::kConsumerWarps, Traits::kConsumerRegisters, Traits::kProducerRegisters> roles;
  const int warp = roles.warp;
  const int producer = roles.producer;
  const ClusterShape cluster = params.scheduler.cluster();
  const auto rank = static_cast<int>(blockIdx.x);
  // Constant zeros save registers.
  const ClusterPosition position = Traits::kMulticasts || Traits::kGrouped
                                       ? params.scheduler.position_of(rank)
                                       : ClusterPosition{0, 0, rank};
  Pipeline pipeline(shared, params.layout.stage_bytes,
                    reinterpret_cast<Barrier*>(shared + params.layout.pipeline_barriers), params.stages);
  GroupedScheduler::Reading early_indices;
  if constexpr (Traits::kGrouped) {
    if (producer == kProducerWarps) early_indices = params.grouped.scheduler.read(ptx::lane_index());
  }
  roles.set_up([&]() __attribute__((always_inline)) {
    if (producer < 0) {
      Kernel::Epilogue::initialise_barriers(params, warp, shared);
      if constexpr (Traits::kGrouped) {
        const int a_threads = Loader::takes_warp_for_a(params) ? kWarpSize : 1;
        const int whole_warps = Traits::kConsumerWarps + (SideLoader::needed(params) ? 1 : 0);
        typename Kernel::Work(params, position, shared)
            .initialise_barriers(warp, whole_warps * kWarpSize + a_threads + 1);
      }
    } else if (producer < Loader::kProducers) {
      Loader::prefetch_maps(params, producer);
    } else if (producer == Loader::kProducers) {
      SideLoader(params, shared).initialise_barriers();
      Kernel::Epilogue::prefetch_maps(params);
    }
    // A grouped tile's producers have enough set-up of their own, so only its consumers initialise the
    // pipeline.
    const int sharing = Traits::kGrouped ? Traits::kConsumerWarps : Traits::kThreads / kWarpSize;
    if (!Traits::kGrouped || producer < 0)
      pipeline.initialise(warp, sharing, Loader::arrivals(params),
                          Kernel::Mainloop::releases_per_stage(cluster));
  });

  const auto consumer_role = [&]() __attribute__((always_inline)) {
    consume<Kernel>(params, warp, position, pipeline, shared);
  };
  const auto producer_role = [&]() __attribute__((always_inline)) {
    if (producer < Loader::kProducers) {
      if (producer == 0 && Loader::takes_warp_for_a(params)) {
        if constexpr (Loader::kCanTakeWarp) produce<Kernel, true>(params, 0, position, pipeline);
      } else if (ptx::elect_one()) {
        produce<Kernel, false>(params, producer, position, pipeline);
      }
    } else if (producer == Loader::kProducers && SideLoader::needed(params)) {
      SideLoader loader(params, shared);
      typename Kernel::Work items(params, position, shared);
      loader.serve(items);
    } else if constexpr (Traits::kGrouped) {
      if (producer == kProducerWarps) typename Kernel::Work(params, position, shared).schedule(early_indices);
    }
  };
  roles.run(cluster.size() > 1, consumer_role, producer_role);
}

}  // namespace ridgeline::gpu
