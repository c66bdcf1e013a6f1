// The decoding kernel's parameters, and the layout of its shared memory.
#pragma once

#include "backend/cuda/common/sync/barrier.cuh"
#include "backend/cuda/plan/attention/decode.h"
#include "backend/cuda/plan/gemm/tile.h"

namespace ridgeline::gpu {

struct DecodeParams {
  DecodeProblem problem;
  FastDivisor head_tiles;
  FastDivisor kv_heads;
  int group;  // The heads of q for each of k.
  int split_shift;
};

// What one block works on.
struct DecodeWork {
  int split;
  int sequence;
  int kv_head;
  int first_head;
  int heads;
  bool writes_cache;

  RL_DEVICE explicit DecodeWork(const DecodeParams& params)
      : split(static_cast<int>(blockIdx.x) & ((1 << params.split_shift) - 1)) {
    const auto [matrix, tile] = params.head_tiles.divide(static_cast<int>(blockIdx.x >> params.split_shift));
    const auto [its_sequence, its_head] = params.kv_heads.divide(matrix);
    sequence = its_sequence;
    kv_head = its_head;
    first_head = kv_head * params.group + tile * kDecodeHeads;
    heads = min(params.group - tile * kDecodeHeads, kDecodeHeads);
    writes_cache = tile == 0;
  }
};

// Four columns of a head's result, before they are normalised.
struct DecodePart {
  float4 values;
  SoftmaxTotal total;
};

// A head of up to kColumns values is padded with zeros. Two blocks fit on an SM, or one and a block of
// strips.
template <Dtype kValueType, int kHeadColumns>
struct DecodeTraits {
  static constexpr Dtype kDtype = kValueType;
  static constexpr int kColumns = kHeadColumns;
  static constexpr int kWarps = kColumns > 128 ? 5 : 12;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kVectors = kColumns / 8;  // In a row.
  static constexpr int kQuads = kColumns / 4;
  static constexpr int kPitch = 2 * kColumns + 16;  // The padding spreads rows over the banks.
  static constexpr int kNewRows = kDecodeHeads + 2;

  static constexpr int kStageBytes = 2 * kDecodeKeys * kPitch;
  static constexpr int kNewRowsOffset = kWarps * kStageBytes;
  static constexpr int kPartsOffset = kNewRowsOffset + kNewRows * kPitch;
  static constexpr int kBarrierOffset = kPartsOffset + kDecodeHeads * kQuads * sizeof(DecodePart);
  static constexpr int kSharedBytes = kBarrierOffset + sizeof(Barrier);
  static_assert(kSharedBytes <= kHalfSharedBytes);

  // A warp's keys, and then its values.
  RL_DEVICE static std::byte* stage(int warp) { return ptx::dynamic_shared_memory() + warp * kStageBytes; }
  // At the end, the stage holds the warp's accumulators for each head, each followed by its SoftmaxTotal.
  RL_DEVICE static float* sums(int warp, int head) {
    return reinterpret_cast<float*>(stage(warp)) + head * (kColumns + 4);
  }
  // The new token's rows: the heads of q, and then k and v.
  RL_DEVICE static std::byte* new_row(int row) {
    return ptx::dynamic_shared_memory() + kNewRowsOffset + row * kPitch;
  }
  // The DSMEM reduction buffer.
  RL_DEVICE static DecodePart* parts() {
    return reinterpret_cast<DecodePart*>(ptx::dynamic_shared_memory() + kPartsOffset);
  }
  RL_DEVICE static Barrier& parts_barrier() {
    return *reinterpret_cast<Barrier*>(ptx::dynamic_shared_memory() + kBarrierOffset);
  }
};

}  // namespace ridgeline::gpu
