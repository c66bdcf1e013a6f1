// Where a mixed tile's consumer thread finds the codes, scales and zero points of its two rows of B in a
// stage.
#pragma once

#include "backend/cuda/sm90/gemm/stage_reader.cuh"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"

namespace ridgeline::gpu {

template <class Traits>
class MixedStageReader : public StageReader<Traits> {
 public:
  // A stage has this many blocks of kUpcastK values along K.
  static constexpr int kBlocks = Traits::kStageK / kUpcastK;

  // The addresses are uniform across the warp, so a load adds them for free.
  struct Weights {
    uint32_t codes[2];
    uint32_t scales;
  };

  // A thread's loads of codes start `first_byte` into each unit of 16 bytes.
  RL_DEVICE MixedStageReader(const MixedGemmParams& params, const ConsumerWarp& warp,
                             ClusterPosition position, Pipeline pipeline, int first_byte)
      : StageReader<Traits>(params, warp, position, pipeline),
        params_(params),
        strip_(warp.index, params.epilogue),
        first_scales_(ptx::shared_address(pipeline.first_stage()) + params.layout.weight_scales) {
    constexpr int kUnits = Traits::kBRowBytes / kUnitBytes;
    const int row = strip_.stage_row(warp.lane / 4, 0);
    code_offset_ = ptx::keep(row * Traits::kBRowBytes + row * kUnits / 8 % kUnits * kUnitBytes + first_byte);
    const int entry = strip_.column(warp.lane / 4, 0) * params.row_step;
    scale_offset_ = ptx::keep(entry * scale_pitch());
    zero_offset_ = ptx::keep(entry);
  }

  RL_DEVICE const Strip<Traits>& strip() const { return strip_; }

  // For the stage that the pipeline is at, which is the kth along K.
  RL_DEVICE Weights weights(int k) const {
    const int in_run = Traits::kFp4 ? (k * kBlocks >> params_.group_shift) % kFp4ScaleRun : 0;
    const uint32_t codes = ptx::shared_address(this->stage_data()) + params_.layout.a_bytes;
    const int next_row = strip_.stage_row(0, 1) - strip_.stage_row(0, 0);
    return {{ptx::keep_uniform(codes), ptx::keep_uniform(codes + next_row * Traits::kBRowBytes)},
            ptx::keep_uniform(first_scales_ + this->stage_index() * params_.weight_scales.stage_bytes() +
                              in_run)};
  }

  // With a `first_byte` of 2 (lane % 4), this is lane % 4, and takes no register of its own.
  RL_DEVICE uint32_t place_in_row() const { return code_offset_ / 2 % 4; }

  RL_DEVICE uint32_t code_address(const Weights& weights, int h, int unit) const {
    return weights.codes[h] + (code_offset_ ^ (unit * kUnitBytes));
  }
  RL_DEVICE uint32_t scale_address(const Weights& weights, int h, int block) const {
    return weights.scales + params_.scale_offsets[block][h] + scale_offset_;
  }
  RL_DEVICE uint32_t zero_address(const Weights& weights, int h, int block) const {
    return weights.scales + params_.zero_offsets[block][h] + zero_offset_;
  }

  // Each lane has read the stage with plain loads, and one lane releases it for all.
  RL_DEVICE void release_weights(int stage) const {
    __syncwarp();
    this->release(stage);
  }

 private:
  static constexpr int kUnitBytes = 16;  // The unit that the swizzle moves.

  RL_DEVICE int scale_pitch() const {
    if constexpr (Traits::kFp4) return kFp4ScaleRun;
    return Traits::kScalesA ? size_of(params_.scale_dtype) : 2;
  }

  const MixedGemmParams& params_;
  const Strip<Traits> strip_;
  const uint32_t first_scales_;
  uint32_t code_offset_;
  uint32_t scale_offset_;
  uint32_t zero_offset_;
};

}  // namespace ridgeline::gpu
