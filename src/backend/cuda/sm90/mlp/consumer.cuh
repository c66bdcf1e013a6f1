// A consumer warpgroup of the fused MLP, which has 64 rows. The two consumers ping-pong: one issues a step's
// first GEMM and the previous step's second GEMM, while the other computes its activations.
#pragma once

#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/mlp/result_writer.cuh"

namespace ridgeline::gpu {

template <Dtype kDtype, int kWidth>
class MlpConsumer {
 public:
  RL_DEVICE MlpConsumer(const MlpParams& params, int consumer)
      : params_(params),
        consumer_(consumer),
        first_release_(ptx::keep(ptx::lane_index() < static_cast<int>(gridDim.x)
                                     ? ptx::address_in_block(&weights_.empty(0), ptx::lane_index())
                                     : 0)) {}

  RL_DEVICE void run() {
    if (consumer_ == 1) ping_pong_pass();
    for_each_tile(params_, [&](int row) __attribute__((always_inline)) { compute(row); });
    if (consumer_ == 0) ping_pong_wait();
    // Shared memory must outlive the stores that read it.
    if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>());
  }

 private:
  static constexpr int kAtomSteps = kMlpAtom / 16;
  static constexpr int kInputSteps = kWidth / 16;
  // This many steps of x stay in registers. The first GEMM is so narrow that reading all of x from shared
  // memory would saturate it.
  static constexpr int kHeldSteps = smaller(kInputSteps, kWidth > 128 ? 6 : 8);
  static constexpr int kFirstPingPongBarrier = 1;  // Barrier 0 is __syncthreads.

  using Fragment = uint32_t[4];

  struct Registers {
    float acc[kWidth / 2];
    float hidden[kMlpAtom / 2];
    Fragment activations[kAtomSteps];
    Fragment inputs[kHeldSteps];
  };

  RL_DEVICE void ping_pong_wait() const {
    ptx::named_barrier_sync(kFirstPingPongBarrier + consumer_, 2 * kWarpgroupSize);
  }
  RL_DEVICE void ping_pong_pass() const {
    ptx::named_barrier_arrive(kFirstPingPongBarrier + (consumer_ ^ 1), 2 * kWarpgroupSize);
  }

  RL_DEVICE uint32_t own_inputs() const {
    return ptx::shared_address(ptx::dynamic_shared_memory()) + consumer_ * MlpLayout(kWidth).stage_bytes;
  }
  RL_DEVICE static uint64_t descriptor(uint32_t origin, int step) {
    return ptx::swizzled_descriptor(
        ptx::advanced(origin, step / kAtomSteps * kMlpAtomBytes + step % kAtomSteps * 32));
  }

  struct Stage {
    int index;
    uint32_t origin;
  };
  RL_DEVICE Stage take_stage() {
    const Stage stage{weights_.stage(), ptx::tile_origin(ptx::shared_address(weights_.data()), 0)};
    weights_.consumer_wait();
    weights_.advance();
    return stage;
  }
  // Releases a stage in every block of the cluster, with one lane for each block.
  RL_DEVICE void release(Stage stage) const {
    if (first_release_ != 0)
      ptx::arrive_remotely(first_release_ + stage.index * Pipeline::kBarrierBytesPerStage);
  }

  RL_DEVICE void issue_first(Registers& own, Stage stage) const {
    const uint32_t inputs = ptx::tile_origin(own_inputs(), 0);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step)
      ptx::RegisterWgmma<kDtype, kMlpAtom>::issue(own.hidden, own.inputs[step],
                                                  descriptor(stage.origin, step), step > 0);
#pragma unroll
    for (int step = kHeldSteps; step < kInputSteps; ++step) {
      ptx::Wgmma<kDtype, kMlpAtom>::template issue<false, false>(own.hidden, descriptor(inputs, step),
                                                                 descriptor(stage.origin, step), true);
    }
    ptx::wgmma_commit();
  }

  RL_DEVICE static void issue_second(Registers& own, Stage stage, bool accumulates) {
#pragma unroll
    for (int step = 0; step < kAtomSteps; ++step) {
      ptx::RegisterWgmma<kDtype, kWidth>::issue(own.acc, own.activations[step],
                                                descriptor(stage.origin, step), accumulates || step > 0);
    }
    ptx::wgmma_commit();
  }

  // Adds the bias and applies the activation, once all but kStillPending wgmma groups are done.
  template <int kStillPending>
  RL_DEVICE void activate(Registers& own, Stage stage, int step) const {
    uint32_t bias[kAtomPairs];
    load_pairs(params_.b1, step * kMlpAtom, params_.hidden, bias);
    ptx::wgmma_wait<kStillPending>();
    ptx::pin_registers(own.hidden);
    release(stage);
    if (step == params_.steps - 1) MlpPipelines<kWidth>::inputs().empty(consumer_).arrive();
    add_pairs<kDtype>(own.hidden, 0, bias);
    add_pairs<kDtype>(own.hidden, 1, bias);
    visit_activation<ptx::FastMath>(params_.activation, [&](auto function) {
#pragma unroll
      for (float& value : own.hidden) value = function(value);
    });
  }

  RL_DEVICE static void round_activations(Registers& own) {
#pragma unroll
    for (int step = 0; step < kAtomSteps; ++step) {
      round_fragment<kDtype>(own.hidden + 8 * step, own.activations[step]);
      ptx::pin_registers(own.activations[step]);
    }
  }

  RL_DEVICE void finish_second(Registers& own, Stage stage) const {
    ptx::wgmma_wait<0>();
    ptx::pin_registers(own.acc);
    release(stage);
  }

  RL_DEVICE void compute(int row) {
    Registers own;
    ptx::discard_registers(own.acc);
    ptx::discard_registers(own.hidden);
    MlpPipelines<kWidth>::inputs().full(consumer_).wait(tiles_++ & 1);
    const uint32_t warp_inputs = own_inputs() + ptx::warp_index() % 4 * kWarpRows * kStageKBytes;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ptx::load_matrices(
          warp_inputs + step / kAtomSteps * kMlpAtomBytes + (fragment_offset() ^ step % kAtomSteps << 5),
          own.inputs[step]);
    }

    const Stage opening = take_stage();
    ping_pong_wait();
    ptx::wgmma_fence();
    issue_first(own, opening);
    ping_pong_pass();
    activate<0>(own, opening, 0);
    round_activations(own);
#pragma unroll 1
    for (int step = 1; step < params_.steps; ++step) {
      const Stage first = take_stage();
      const Stage second = take_stage();
      ping_pong_wait();
      ptx::wgmma_fence();
      issue_first(own, first);
      issue_second(own, second, step > 1);
      ping_pong_pass();
      activate<1>(own, first, step);
      finish_second(own, second);
      round_activations(own);
    }
    const Stage closing = take_stage();
    ping_pong_wait();
    ptx::wgmma_fence();
    issue_second(own, closing, params_.steps > 1);
    ping_pong_pass();
    finish_second(own, closing);
    write_result<kDtype, kWidth>(params_, row, own.acc);
  }

  const MlpParams& params_;
  const int consumer_;
  Pipeline weights_ = MlpPipelines<kWidth>::weights();
  // The first stage's empty barrier in the block that this lane signals, or 0 if it signals none.
  const uint32_t first_release_;
  uint32_t tiles_ = 0;
};

}  // namespace ridgeline::gpu
