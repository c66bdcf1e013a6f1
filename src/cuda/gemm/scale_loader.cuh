// Brings both operands' scales from any strides and types into a ring of their own, and then the bias.
#pragma once

#include "cuda/gemm/tile_bias.cuh"

namespace ridgeline::gpu {

// An entry of this ring is a chunk: for each of kChunkStages stages, one row of ScaleLayout.
RL_DEVICE Ring scale_ring(const ScaledGemmParams& params, std::byte* shared) {
  return {shared + params.layout.scales, params.scale_layout.chunk_bytes(),
          reinterpret_cast<Barrier*>(shared + params.layout.scale_barriers), params.scale_chunks};
}

// A lane serves one stage of each chunk, and every eighth scale of it. Whichever axis of the scales is
// contiguous, the warp then reads whole sectors or halves of them.
template <class Traits>
class ScaleLoader {
 public:
  RL_DEVICE ScaleLoader(const ScaledGemmParams& params, std::byte* shared)
      : params_(params), ring_(scale_ring(params, shared)), bias_(params, shared) {}

  RL_DEVICE static bool needed(const GemmParams& /*params*/) { return true; }

  // By one thread.
  RL_DEVICE void initialise_barriers() {
    ring_.initialise(0, 1, kWarpSize, Traits::kWarpsPerTile * kWarpSize);
    bias_.initialise_barriers();
  }

  // By the whole warp.
  RL_DEVICE void load(const WorkItem& work) {
    const int own_stage = ptx::lane_index() % kChunkStages;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int first = work.k_begin; first < work.k_end; first += kChunkStages, ring_.advance()) {
      ring_.wait_until_empty();
      if (first + own_stage < work.k_end)
        load_stage(work, first + own_stage,
                   reinterpret_cast<float*>(ring_.data()) + own_stage * params_.scale_layout.pitch);
      Barrier& full = ring_.full(ring_.stage());
      ptx::hold_until_words_are_copied(full.word());
      full.arrive();
      __syncwarp();
    }
    if (BiasLoader<Traits>::needed(params_)) bias_.load(work);
  }

  RL_DEVICE static void drain() { ptx::wait_for_copied_words(); }

 private:
  static constexpr int kAtOnce = kWarpSize / kChunkStages;

  // The scales of `rows` rows from `first_row` on, for one block along K.
  struct Strip {
    BatchIndex batch;
    int block_column;
    int first_row;
    int rows;
    int row_of_whole;  // Where row 0 lies among the blocks.
  };

  // A's strip, B's, and that of a gate's up half.
  RL_DEVICE void load_stage(const WorkItem& work, int stage, float* entries) const {
    const int strips = Traits::kAllowsGate && params_.epilogue.activation.gated() ? 3 : 2;
#pragma unroll 1
    for (int index = 0; index < strips; ++index) {
      const ScaleFeed& feed = params_.scale_feeds[index > 0];
      const Strip strip{work.batch(), feed.block_stages.divide(stage).quotient,
                        index > 0 ? work.column : work.row, index > 0 ? work.valid_columns : work.valid_rows,
                        index == 2 ? feed.first_up_row : static_cast<int>(feed.operand.first_row)};
      float* entry = entries + (index > 0 ? Traits::kRows : 0) +
                     (index == 2 ? params_.scale_layout.b_entries / 2 : 0) + ptx::lane_index() / kChunkStages;
      if (feed.is_ready) {
        copy(feed, strip, entry);
      } else {
        convert(feed, strip, entry);
      }
    }
  }

  RL_DEVICE static int block_row(const ScaleFeed& feed, const Strip& strip, int row) {
    return feed.block_rows
        .divide(strip.row_of_whole + (strip.first_row + row) * static_cast<int>(feed.operand.row_step))
        .quotient;
  }

  RL_DEVICE static void copy(const ScaleFeed& feed, const Strip& strip, float* entry) {
    const Matrix& scales = feed.operand.scales;
    const auto* first = reinterpret_cast<const float*>(scales.address(strip.batch, 0, strip.block_column));
#pragma unroll 2
    for (int row = ptx::lane_index() / kChunkStages * feed.entry_rows; row < strip.rows;
         row += kAtOnce * feed.entry_rows, entry += kAtOnce) {
      ptx::copy_word(entry, first + block_row(feed, strip, row) * scales.row_stride);
    }
  }

  // Waits for its loads, so it has a few in flight at once.
  RL_DEVICE static void convert(const ScaleFeed& feed, const Strip& strip, float* entry) {
    constexpr int kInFlight = 4;
    const Operand& operand = feed.operand;
    const int step = kAtOnce * feed.entry_rows;
#pragma unroll 1
    for (int row = ptx::lane_index() / kChunkStages * feed.entry_rows; row < strip.rows;
         row += kInFlight * step, entry += kInFlight * kAtOnce) {
      uint32_t bits[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (operand.quantized() && row + i * step < strip.rows)
          bits[i] =
              operand.scale_bits(strip.batch, block_row(feed, strip, row + i * step), strip.block_column);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * step >= strip.rows) break;
        entry[i * kAtOnce] = (operand.quantized() ? operand.widen_scale(bits[i]) : 1.0F) *
                             operand.global(strip.batch, strip.first_row + row + i * step);
      }
    }
  }

  const ScaledGemmParams& params_;
  Ring ring_;
  BiasLoader<Traits> bias_;
};

}  // namespace ridgeline::gpu
