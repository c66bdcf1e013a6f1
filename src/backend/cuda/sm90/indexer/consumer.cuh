// A consumer of the indexer's kernel. Keys are the rows of its GEMM, and the heads of its queries are the
// columns. So a thread sums most of a logit's heads by itself, with their weights in its registers.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/indexer/work.cuh"

namespace ridgeline::gpu {

template <class Traits>
class IndexerConsumer {
 public:
  RL_DEVICE IndexerConsumer(const IndexerParams& params, int warp)
      : problem_(params.problem),
        column_step_(params.column_step),
        consumer_(warp / 4),
        first_row_(warp % 4 * kWarpRows + lane_ / 4) {}

  RL_DEVICE void run(const IndexerWork& work) {
    if (work.block_begin == work.block_end) return;
    begin_tile(work);
    queries_.consumer_wait();
    // A block's logits are finished and stored while the next block is multiplied.
    Sums sums{.key = -1};
#pragma unroll 1
    for (int block = work.block_begin; block < work.block_end; ++block) {
      float dots[kIndexerColumns / 2];
      issue(dots);
      const float scales[] = {Traits::scales(keys_.stage())[first_row_],
                              Traits::scales(keys_.stage())[first_row_ + 8]};
      store(sums);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(dots);
      keys_.empty(keys_.stage()).arrive();  // Each lane has read scales from the stage.
      keys_.advance();
      sums = summed(dots, scales, block * kMmaRows + first_row_ + lane_ % 2 * 8);
    }
    store(sums);
    if (lane_ == 0) queries_.empty(queries_.stage()).arrive();
    queries_.advance();
  }

 private:
  static constexpr int kOwnQueries = kIndexerColumns / Traits::kHeads;
  static constexpr int kMmaK = 32;

  // Of each pair of queries, a thread stores one query's logit of one key.
  struct Destination {
    std::byte* first;  // Where key 0 would go.
    int begin;
    int end;
  };

  // A thread's share of the logits of its two keys, and which of them it will store.
  struct Sums {
    float of[kOwnQueries][2] = {};
    float factor = 0;
    int key;
  };

  RL_DEVICE void begin_tile(const IndexerWork& work) {
    const int first_query = work.first_query + consumer_ * kOwnQueries;
#pragma unroll
    for (int i = 0; i < kIndexerColumns / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const int query = first_query + column / Traits::kHeads;
      const int head = column % Traits::kHeads + lane_ % 4 * 2;
      const std::byte* address = problem_.weights.address(
          {work.sequence, 0}, min(query, problem_.queries - 1), min(head, problem_.heads - 1));
      weights_[i] = same_bits<float>(load_bits(address, problem_.weights.dtype));
    }
    // Upcasting in the loop above would wait for each load in turn.
#pragma unroll
    for (int i = 0; i < kIndexerColumns / 4; ++i) {
      const int head = (i / 2 * 8 + i % 2) % Traits::kHeads + lane_ % 4 * 2;
      weights_[i] =
          head < problem_.heads ? upcast(same_bits<uint32_t>(weights_[i]), problem_.weights.dtype) : 0;
    }
#pragma unroll
    for (int pair = 0; pair < kOwnQueries / 2; ++pair) {
      const int query = first_query + 2 * pair + lane_ % 4 / 2;
      const auto [begin, end, shift] = problem_.range_of(work.sequence, min(query, problem_.queries - 1));
      destinations_[pair] = {problem_.out.address({work.sequence, 0}, query, -shift), begin,
                             query < problem_.queries ? end : 0};
    }
  }

  RL_DEVICE void issue(float (&dots)[kIndexerColumns / 2]) const {
    const uint32_t keys = ptx::tile_origin(ptx::shared_address(keys_.data()), 0);
    const uint32_t queries = ptx::tile_origin(
        ptx::shared_address(queries_.data()) + consumer_ * kIndexerColumns * kStageKBytes, 0);
    keys_.consumer_wait();
    ptx::discard_registers(dots);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Traits::kHeadDim; k += kMmaK)
      ptx::Wgmma<Dtype::kFloat8E4m3, kIndexerColumns>::issue<false, false>(
          dots, ptx::swizzled_descriptor(ptx::advanced(keys, k)),
          ptx::swizzled_descriptor(ptx::advanced(queries, k)), k > 0);
    ptx::wgmma_commit();
  }

  // Of two sums, returns the one that this lane keeps, with the share of it that the lane at `distance` had.
  RL_DEVICE float traded(float first, float second, int distance) const {
    const bool keeps_second = (lane_ & distance) != 0;
    return (keeps_second ? second : first) + __shfl_xor_sync(~0U, keeps_second ? first : second, distance);
  }

  // relu(scale * dot) is |scale| * relu(sign * dot).
  RL_DEVICE Sums summed(float (&dots)[kIndexerColumns / 2], const float (&scales)[2], int key) const {
    if (ptx::any_lane(fminf(scales[0], scales[1]) < 0)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kIndexerColumns / 2; ++i) dots[i] *= copysignf(1, scales[i / 2 % 2]);
    }
    Sums sums{.factor = fabsf(lane_ % 2 == 0 ? scales[0] : scales[1]), .key = key};
#pragma unroll
    for (int i = 0; i < kIndexerColumns / 2; ++i) {
      float& sum = sums.of[i / (Traits::kHeads / 2)][i / 2 % 2];
      sum = fmaf(ptx::FastMath::at_least(dots[i], 0), weights_[i / 4 * 2 + i % 2], sum);
    }
    return sums;
  }

  RL_DEVICE void store(const Sums& sums) const {
    const Dtype dtype = problem_.out.dtype;
#pragma unroll
    for (int pair = 0; pair < kOwnQueries / 2; ++pair) {
      const auto of_own_key = [&](int query) { return traded(sums.of[query][0], sums.of[query][1], 1); };
      const float first = of_own_key(2 * pair);
      const float logit = sums.factor * traded(first, of_own_key(2 * pair + 1), 2);
      const Destination& destination = destinations_[pair];
      const bool inside = sums.key >= destination.begin && sums.key < destination.end;
      std::byte* address = destination.first + int64_t{sums.key} * column_step_;
      const uint32_t rounded = dtype == Dtype::kBfloat16 ? ptx::round_pair<Dtype::kBfloat16>(logit, 0)
                                                         : ptx::round_pair<Dtype::kFloat16>(logit, 0);
      if (inside && dtype == Dtype::kFloat32) write_at(address, logit);
      if (inside && dtype != Dtype::kFloat32) write_at(address, static_cast<uint16_t>(rounded));
    }
  }

  const IndexerProblem& problem_;
  const int& column_step_;
  const int lane_ = ptx::lane_index();
  const int consumer_;
  const int first_row_;
  Pipeline queries_ = Traits::query_pipeline();
  Pipeline keys_ = Traits::key_pipeline();
  float weights_[kIndexerColumns / 4];
  Destination destinations_[kOwnQueries / 2];
};

}  // namespace ridgeline::gpu
