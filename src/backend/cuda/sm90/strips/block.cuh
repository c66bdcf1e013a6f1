// A block that multiplies strips of a weight, of eight rows each, by inputs that it holds in shared memory.
//
// The strips' chunks are dealt to the warps round robin. Each warp has a pipeline of its own, which it
// fills by TMA and drains by mma.sync. Plain loads would not do: those in flight need room in L1, of which
// there is little beside this much shared memory.
#pragma once

#include "backend/cuda/common/norm/team.cuh"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/common/sync/barrier.cuh"
#include "backend/cuda/common/sync/parameters.cuh"
#include "backend/cuda/plan/gemm/strips.h"
#include "backend/cuda/plan/gemm/tile.h"

namespace ridgeline::gpu {

inline constexpr int kStripThreads = kStripWarps * kWarpSize;

struct Strip {
  const CUtensorMap* map;
  int matrix;  // It is negative if the strip is to be left out.
  int first_row;
  int first_input;
};

// The whole warp calls strip_at(index), for the block's strip of that index.
template <Dtype kDtype, class StripAt>
class StripBlock {
 public:
  RL_DEVICE StripBlock(const StripPlan& plan, int strips, StripAt strip_at)
      : plan_(plan), strip_at_(strip_at), strips_(strips), loading_(plan.chunks.divide(warp_)) {
    if (lane_ < plan.stages) full(lane_).initialise(1);
    fence_async_proxy();
    __syncwarp();
  }

  RL_DEVICE void start_loads() {
#pragma unroll 1
    for (int stage = 0; stage < plan_.stages; ++stage) load_next(stage);
    // A short K leaves a warp with no chunk of some strips.
#pragma unroll 1
    for (int index = lane_; index < strips_ * plan_.inputs_at_once * kRowsInStrip; index += kWarpSize)
      partial_sums(index)[warp_] = 0;
    __syncwarp();
  }

  // Copies the inputs to shared memory, times `norm` if that is present. It comes after the PDL wait.
  RL_DEVICE void hold_inputs(const Matrix& x, const Matrix& norm = {}, float norm_offset = 0) const {
    constexpr int kInFlight = 4;
    allow_next_if_loaded();
    const int step = kWarpSize << row_shift();
    const int vectors = plan_.k / kVectorValues;
    float squares[1] = {};
#pragma unroll 1
    for (int row = warp_ >> row_shift(); row < plan_.inputs; row += kStripWarps) {
#pragma unroll 1
      for (int first = static_cast<int>(threadIdx.x) & (step - 1); first < vectors;
           first += kInFlight * step) {
        Packed values[kInFlight];
        Packed factors[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int index = first + i * step;
          values[i] = Packed::at(x.data + row * x.row_stride * 2 + index * Packed::kBytes, index < vectors);
          factors[i] = Packed::at(norm.data + index * Packed::kBytes, index < vectors && norm.present());
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i * step >= vectors) break;
          if (norm.present()) values[i] = weighted(values[i], factors[i], norm_offset, squares[0]);
          values[i].store(input_row(row) + (first + i * step) * Packed::kBytes);
        }
      }
    }
    if (norm.present()) {
      Team::add_among_lanes(squares, kWarpSize);
      if (lane_ == 0) squares_of(warp_) = squares[0];
    }
    __syncthreads();
  }

  // Returns once the block's sums are all there.
  RL_DEVICE void multiply() {
    float acc[kChains][4] = {};
    int stage = 0;
    uint32_t parity = 0;
#pragma unroll 1
    for (Task task = plan_.chunks.divide(warp_); task.quotient < strips_;) {
      const auto [index, chunk] = task;
      const Strip strip = strip_at_(index);
      full(stage).wait(parity);
      if (strip.matrix >= 0) multiply_chunk(stage, strip.first_input, chunk * kStripChunkK, acc);
      if (loading_.quotient < strips_) {
        fence_async_proxy();
        __syncwarp();
        load_next(stage);
        allow_next_if_loaded();
      }
      task = after(task);
      if (task.quotient != index) put_aside(index, acc);
      if (++stage == plan_.stages) {
        stage = 0;
        parity ^= 1;
      }
    }
    __syncthreads();
  }

  // `input` counts from the strip's first.
  RL_DEVICE float sum(int strip, int input, int row) const {
    const auto* of_warps = reinterpret_cast<const float4*>(
        partial_sums((strip * plan_.inputs_at_once + input) * kRowsInStrip + row));
    const auto total = [](float4 four) { return (four.x + four.y) + (four.z + four.w); };
    return total(of_warps[0]) + total(of_warps[1]);
  }

  RL_DEVICE float sum_of_squares(int input) const {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kStripWarps; ++warp)
      total += warp >> row_shift() == input ? squares_of(warp) : 0;
    return total;
  }

 private:
  using Packed = PackedVector<kDtype>;
  static constexpr int kChains = 4;  // Of mma.sync that do not wait for one another.

  using Task = decltype(FastDivisor().divide(0));  // A strip, and a chunk of it.

  RL_DEVICE Task after(Task task) const {
    const auto [strips, chunk] = plan_.chunks.divide(task.remainder + kStripWarps);
    return {task.quotient + strips, chunk};
  }

  // 2^row_shift warps share a row of input.
  RL_DEVICE int row_shift() const { return plan_.inputs > 4 ? 0 : (plan_.inputs > 2 ? 1 : 4 - plan_.inputs); }

  RL_DEVICE Barrier& full(int stage) const {
    return reinterpret_cast<Barrier*>(shared_ + plan_.barriers)[stage * kStripWarps + warp_];
  }
  RL_DEVICE std::byte* stage_row(int stage, int row) const {
    return shared_ + ((stage * kStripWarps + warp_) * kRowsInStrip + row) * 2 * kStripChunkK;
  }
  RL_DEVICE std::byte* input_row(int row) const {
    return shared_ + plan_.input_rows + row * plan_.input_pitch();
  }
  RL_DEVICE float& squares_of(int warp) const {
    return reinterpret_cast<float*>(shared_ + plan_.squares)[warp];
  }
  // One sum has a part for each warp.
  RL_DEVICE float* partial_sums(int index) const {
    return reinterpret_cast<float*>(shared_ + plan_.partial_sums) + index * kStripWarps;
  }

  RL_DEVICE static Packed weighted(const Packed& values, const Packed& factors, float offset,
                                   float& squares) {
    VectorValues products;
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      squares = fmaf(values[i], values[i], squares);
      products[i] = values[i] * (factors[i] + offset);
    }
    return Packed::rounded(products);
  }

  RL_DEVICE void load_next(int stage) {
    if (loading_.quotient >= strips_) return;
    const Strip strip = strip_at_(loading_.quotient);
    if (ptx::elect_one()) {
      full(stage).arrive_expecting(strip.matrix >= 0 ? kStripChunkBytes : 0);
      if (strip.matrix >= 0)
        ptx::tma_load(stage_row(stage, 0), *strip.map,
                      {loading_.remainder * kStripChunkK, strip.first_row, strip.matrix, 0},
                      full(stage).word(), ptx::L2Policy::kEvictFirst);
    }
    __syncwarp();
    loading_ = after(loading_);
  }

  // If the next kernel started beside this one any sooner, its first loads would be over before the memory
  // falls idle.
  RL_DEVICE void allow_next_if_loaded() const {
    if (loading_.quotient >= strips_ || plan_.fills_sm) ptx::allow_next_kernel();
  }

  // The inputs are the mma's A, and the strip is its B. A GEMM may take its K in any order, so a lane reads
  // whole vectors of both. A strip's odd rows read each pair of vectors in reverse, to be in other banks than
  // the even ones. A's last eight rows have the inputs in that order.
  RL_DEVICE void multiply_chunk(int stage, int first_input, int k, float (&acc)[kChains][4]) const {
    using Vector = Words<Packed::kBytes>;
    constexpr int kVectors = kStripChunkK / (4 * kVectorValues);
    const int g = lane_ / 4;
    const auto own = [&](int i) { return (4 * i + lane_ % 4) * kVectorValues; };
    Vector a[kVectors] = {};
    Vector b[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      b[i] = read_at<Vector>(stage_row(stage, g) + 2 * own(i ^ (g % 2)));
      if (k + own(i) < plan_.k && g < plan_.inputs_at_once)
        a[i] = read_at<Vector>(input_row(first_input + g) + 2 * (k + own(i)));
    }
#pragma unroll
    for (int step = 0; step < 2 * kVectors; ++step) {
      const int i = step / 2;
      const int word = step % 2 * 2;
      ptx::warp_mma<kDtype>(
          acc[step % kChains],
          {a[i].words[word], a[i ^ 1].words[word], a[i].words[word + 1], a[i ^ 1].words[word + 1]},
          b[i].words[word], b[i].words[word + 1]);
    }
  }

  RL_DEVICE void put_aside(int strip, float (&acc)[kChains][4]) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int i = 3 * odd;
      if (lane_ / 4 < plan_.inputs_at_once)
        partial_sums(strip * plan_.inputs_at_once * kRowsInStrip + 2 * lane_ + odd)[warp_] =
            (acc[0][i] + acc[1][i]) + (acc[2][i] + acc[3][i]);
#pragma unroll
      for (auto& chain : acc) chain[i] = 0;
    }
  }

  const StripPlan& plan_;
  StripAt strip_at_;
  std::byte* const shared_ = ptx::dynamic_shared_memory();
  const int warp_ = ptx::warp_index();
  const int lane_ = ptx::lane_index();
  const int strips_;
  Task loading_;
};

inline void encode_strip_map(CUtensorMap& map, const Matrix& weight, Extent size, int64_t matrices = 1) {
  encode_dense_map(map, weight, size, {1, matrices}, {kRowsInStrip, kStripChunkK});
}

// The units of this block.
struct BlockUnits {
  int first;
  int count;

  RL_DEVICE explicit BlockUnits(const StripPlan& plan)
      : first(static_cast<int>(blockIdx.x) * plan.block_units),
        count(min(plan.block_units, plan.units - first)) {}
};

}  // namespace ridgeline::gpu
