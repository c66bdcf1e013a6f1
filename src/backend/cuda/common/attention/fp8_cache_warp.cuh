// One warp's share of attention over an FP8 cache. Keys and values go from memory straight to registers,
// where they are upcast to fp16 for mma.sync. Q is not quantised, and the sums are true fp32.
//
// A GEMM may take its K in any order, and may give its columns in any order. So each thread loads whole
// vectors, and Q and the accumulators are ordered to match.
#pragma once

#include "backend/cuda/common/attention/score_rules.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/common/quantize/narrow.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/plan/attention/portable_tiles.h"

namespace ridgeline::gpu {

template <int kTile>
struct Fp8CacheTraits {
  static constexpr Dtype kDtype = Dtype::kFloat16;
  static constexpr int kHeadDim = kFp8CacheTiles[kTile].head_dim;
  static constexpr int kKeys = kFp8CacheTiles[kTile].keys;
  static constexpr int kWays = fp8_cache_ways(kFp8CacheTiles[kTile]);
  static constexpr int kColumns = smaller(kHeadDim, kFp8CacheColumns);  // Of V, in one warp.
  static constexpr int kPartQuads = kFp8CacheTiles[kTile].part_quads();
  static constexpr int kBlocksPerSm = kFp8CacheTiles[kTile].blocks_per_sm;
  static constexpr bool kMayAdjustScores = true;
  static constexpr bool kTakesMask = false;
  // Probabilities are multiplied by this, so that fewer are subnormal in fp16.
  static constexpr float kProbabilityUnit = 512;

  using Scores = float[kKeys / 2];

  // There are no registers to hold Q. It is kept in fp16, as each lane's operand of each mma.sync.
  struct Queries {
    uint4 fragments[kHeadDim / 16][kWarpSize];
    float scales[kWarpRows];
  };
};

template <class Traits>
class Fp8CacheWarp {
 public:
  RL_DEVICE Fp8CacheWarp(const AttentionParams& params, const AttentionWork& work,
                         typename Traits::Queries& queries, int warp)
      : params_(params),
        problem_(params.problem),
        work_(work),
        queries_(queries),
        way_(warp % Traits::kWays),
        first_column_(warp / Traits::kWays * Traits::kColumns) {}

  // All of the block's warps must call this. The loads of each block of keys are issued as soon as the block
  // before has left their registers.
  RL_DEVICE void run() {
    int block = work_.block_begin + way_;
    uint32_t offset = offset_in(block);
    load_keys(offset);
    load_values(offset);
    offset = offset_in(block + Traits::kWays);
    uint32_t later_offset = offset_in(block + 2 * Traits::kWays);
    prefetch(offset);
    prefetch(later_offset);
    if (const int warp = ptx::warp_index(); warp < 2) load_queries(warp);
    __syncthreads();
    const ScoreScale query_scale =
        ScoreScale::of(queries_.scales[place_.row(0)], queries_.scales[place_.row(1)]);
#pragma unroll 1
    for (; block < work_.block_end; block += Traits::kWays) {
      typename Traits::Scores scores;
      __syncwarp();  // Keeps the compiler from loading Q ahead of the loop.
      multiply_keys(scores);
      load_keys(offset);
      const bool clear = block >= work_.clear_begin && block < work_.clear_end;
      const ScoreScale scale =
          ScoreRules<Traits>(params_, place_).apply(work_, block, clear, query_scale, scores);
      softmax_.update_pivots(scores, scale);
      softmax_.exponentiate(scores, scale);
      softmax_.rescale(acc_);
      multiply_values(scores);
      load_values(offset);
      offset = later_offset;
      later_offset = offset_in(block + 3 * Traits::kWays);
      prefetch(later_offset);
    }
  }

  // Writes this warp's partial result of each row, in the layout of AttentionTile's parts.
  RL_DEVICE void write_parts(float4 (&parts)[kWarpRows][Traits::kWays][Traits::kPartQuads]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const SoftmaxTotal total = softmax_.totals().whole(h);
      if (place_.row(h) >= params_.scheduler.rows_of(work_)) continue;
      float4* part = parts[place_.row(h)][way_];
      if (first_column_ + place_.first_column() == 0)
        part[Traits::kPartQuads - 1] = {total.most, total.sum, 0, 0};
      // The thread holds 2 kOwnColumns neighbouring columns.
      const auto at = [&](int column) {
        return acc_[column % kOwnColumns * 4 + 2 * h + column / kOwnColumns];
      };
      part += (first_column_ + place_.first_column() * kOwnColumns) / 4;
#pragma unroll
      for (int quad = 0; quad < kOwnColumns / 2; ++quad) {
        const int column = quad / 4 * 16 + quad % 4 * 2;
        part[quad] = {at(column), at(column + 1), at(column + 8), at(column + 9)};
      }
    }
  }

 private:
  static constexpr int kVectorBytes = 16;
  static constexpr int kChunkColumns =
      4 * kVectorBytes;  // The four lanes of a row load this much of a key at once.
  static constexpr int kChunks = Traits::kHeadDim / kChunkColumns;
  static constexpr int kOwnColumns = Traits::kColumns / 8;  // Of each row of V that a thread loads.
  static constexpr uint32_t kNoKey = ~0U;

  // Lane l < 16 finds the block's key l in K, and lane 16 + l finds it in V, in units of kVectorBytes.
  RL_DEVICE uint32_t offset_in(int block) const {
    const int key = block * Traits::kKeys + place_.lane % Traits::kKeys;
    if (block >= work_.block_end || !work_.reaches(key)) return kNoKey;
    const auto [page, row] = problem_.paging.place_of(work_.table_row, key);
    const auto in = [&, page = page, row = row](const Matrix& cache) {
      return page * static_cast<uint32_t>(cache.batch_strides.outer / kVectorBytes) +
             row * static_cast<uint32_t>(cache.row_stride / kVectorBytes);
    };
    return place_.lane < Traits::kKeys ? in(problem_.k) : in(problem_.v);
  }

  // The registers' loads are too few to keep the memory busy, so each lane brings its row of a later block
  // into L2.
  RL_DEVICE void prefetch(uint32_t offset) const {
    const Matrix& cache = place_.lane < Traits::kKeys ? problem_.k : problem_.v;
    if (offset == kNoKey) return;
    ptx::prefetch(cache.data + work_.kv_head * cache.batch_strides.inner + uint64_t{offset} * kVectorBytes +
                  min(first_column_, min(problem_.head_dim, problem_.head_dim_v) - 1));
  }

  // A key that is absent reads as zeros, since a probability of zero would not cancel a NaN.
  template <int kWords>
  RL_DEVICE void load(const Matrix& cache, uint32_t offset, int column, int columns,
                      uint32_t (&words)[kWords]) const {
#pragma unroll
    for (uint32_t& word : words) word = 0;
    if (offset != kNoKey && column < columns)
      ptx::load_once(
          cache.data + work_.kv_head * cache.batch_strides.inner + column + uint64_t{offset} * kVectorBytes,
          words);
  }

  RL_DEVICE int first_in_chunk(int chunk) const {
    return chunk * kChunkColumns + place_.lane % 4 * kVectorBytes;
  }

  RL_DEVICE void load_keys(uint32_t offsets) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t offset = __shfl_sync(~0U, offsets, 8 * half + place_.lane / 4);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        load(problem_.k, offset, first_in_chunk(chunk), problem_.head_dim, keys_[half][chunk]);
    }
  }

  // A thread loads the values of the keys whose scores it holds.
  RL_DEVICE void load_values(uint32_t offsets) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t offset =
          __shfl_sync(~0U, offsets, Traits::kKeys + place_.first_column() + i / 2 * 8 + i % 2);
      load(problem_.v, offset, first_column_ + place_.lane / 4 * kOwnColumns, problem_.head_dim_v,
           values_[i]);
    }
  }

  // Loads every thread's row h. It is multiplied by a power of two that brings it well inside fp16's range.
  RL_DEVICE void load_queries(int h) {
    const auto [query, head] = params_.scheduler.row_of(work_, place_.row(h));
    const std::byte* row = problem_.q.address({work_.batch, head}, work_.first_query + query, 0);
    Words<2 * kVectorBytes> loaded[kChunks] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (query < work_.queries && first_in_chunk(chunk) < problem_.head_dim)
        loaded[chunk] = read_at<Words<2 * kVectorBytes>>(row + 2 * first_in_chunk(chunk));
    }
    const float scale = problem_.scale * problem_.k_scales.load({0, work_.kv_head}, 0, 0);
    const auto value = [&](uint32_t bits) {
      return problem_.q.dtype == Dtype::kBfloat16 ? upcast_bfloat16(bits) : upcast_float16(bits);
    };
    // Magnitudes compare as their bits do.
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kChunks * 8; ++i) {
      const uint32_t pair = loaded[i / 8].words[i % 8] & 0x7fff7fff;
      largest = max(largest, max(pair, pair << 16));
    }
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
    // The largest value goes to between 2^13 and 2^14.
    const uint32_t exponent =
        min(max(same_bits<uint32_t>(value(largest >> 16)) >> kFloatFractionBits, 14U), 254U);
    const float factor = std::isnan(scale)
                             ? scale
                             : copysignf(same_bits<float>((267 - exponent) << kFloatFractionBits), scale);
    if (place_.first_column() == 0)
      queries_.scales[place_.row(h)] =
          positive_scale(scale * same_bits<float>((exponent - 13) << kFloatFractionBits));
#pragma unroll
    for (int i = 0; i < kChunks * 8; ++i) {
      const uint32_t pair = loaded[i / 8].words[i % 8];
      reinterpret_cast<uint32_t*>(&queries_.fragments[i / 2][place_.lane])[i % 2 * 2 + h] =
          ptx::round_pair<Dtype::kFloat16>(value(pair) * factor, value(pair >> 16) * factor);
    }
  }

  RL_DEVICE void multiply_keys(typename Traits::Scores& scores) const {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < 4 * kChunks; ++step) {
      const uint4 words = queries_.fragments[step][place_.lane];
      const uint32_t fragment[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t codes = keys_[half][step / 4][step % 4];
        ptx::warp_mma<Dtype::kFloat16>(sums[half], fragment, e4m3_pair_as_float16(codes),
                                       e4m3_pair_as_float16(codes >> 16));
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = sums[i / 4][i % 4];
  }

  // GEMM number j takes column j of each thread's own.
  RL_DEVICE void multiply_values(const typename Traits::Scores& probabilities) {
    uint32_t fragment[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = ptx::round_pair<Dtype::kFloat16>(probabilities[2 * i] * Traits::kProbabilityUnit,
                                                     probabilities[2 * i + 1] * Traits::kProbabilityUnit);
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      const auto pair = [&](int first_key) {
        const uint32_t codes = ptx::permute(values_[first_key][j / 4], values_[first_key + 1][j / 4],
                                            j % 4 < 2 ? 0x5140 : 0x7362);
        return e4m3_pair_as_float16(codes >> j % 2 * 16);
      };
      float sums[] = {acc_[4 * j], acc_[4 * j + 1], acc_[4 * j + 2], acc_[4 * j + 3]};
      ptx::warp_mma<Dtype::kFloat16>(sums, fragment, pair(0), pair(2));
#pragma unroll
      for (int i = 0; i < 4; ++i) acc_[4 * j + i] = sums[i];
    }
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const AttentionWork& work_;
  typename Traits::Queries& queries_;
  const ThreadPlace place_{0, 0, ptx::lane_index()};
  const int way_;
  const int first_column_;
  OnlineSoftmax<Traits> softmax_;
  uint32_t keys_[2][kChunks][4];
  uint32_t values_[4][kOwnColumns / 4];
  float acc_[4 * kOwnColumns] = {};
};

}  // namespace ridgeline::gpu
