// One warp's attention over its share of a sequence's keys, which are dealt round robin in chunks.
//
// The warp loads a chunk's K by cp.async while it multiplies the last chunk's V, and the reverse. The heads
// are the rows of the first GEMM and the columns of the second, so the scores' registers become the second's
// B.
#pragma once

#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/mma.cuh"
#include "backend/cuda/common/ptx/pairs.cuh"
#include "backend/cuda/sm90/decode/traits.cuh"

namespace ridgeline::gpu {

template <class Traits>
class DecodeWarp {
 public:
  // Starts to load the first chunk.
  RL_DEVICE DecodeWarp(const DecodeParams& params, const DecodeWork& work)
      : problem_(params.problem.attention),
        work_(work),
        step_(Traits::kWarps * kDecodeKeys << params.split_shift),
        newest_(clamped_index(problem_.paging.lengths[work.sequence], problem_.keys) - 1),
        oldest_(max(newest_ - problem_.left, 0)),
        key_((oldest_ / kDecodeKeys + (warp_ << params.split_shift) + work.split) * kDecodeKeys) {
    look_up(key_);
    load<false>(key_);
    load<true>(key_);
  }

  // Leaves its results in its stage. The new token's rows must be ready.
  RL_DEVICE void attend() {
    float acc[Traits::kColumns / 16][4] = {};
    SoftmaxTotal total;
#pragma unroll 1
    for (; key_ <= newest_; key_ += step_) {
      const KeyPlace place = place_;
      look_up(key_ + step_);
      float scores[4];
      receive<false>(place);
      multiply_keys(scores);
      load<false>(key_ + step_);
      const float factor = exponentiate(scores, total);
      receive<true>(place);
      multiply_values(scores, factor, acc);
      load<true>(key_ + step_);
    }
    total.sum += __shfl_xor_sync(~0U, total.sum, 1);
    total.sum += __shfl_xor_sync(~0U, total.sum, 2);
    if (lane_ % 4 == 0)
      *reinterpret_cast<SoftmaxTotal*>(Traits::sums(warp_, lane_ / 4) + Traits::kColumns) = total;
#pragma unroll
    for (int i = 0; i < Traits::kColumns / 4; ++i)
      Traits::sums(warp_, lane_ % 4 * 2 + i % 2)[i / 2 * 8 + lane_ / 4] = acc[i / 4][i % 4];
  }

 private:
  static constexpr int kRowsAtOnce = kWarpSize / Traits::kVectors;

  RL_DEVICE void look_up(int key) {
    if (key <= newest_) place_ = problem_.paging.place_of(work_.sequence, key);
  }

  template <bool kOfValues>
  RL_DEVICE std::byte* row_in_stage(int row) const {
    return Traits::stage(warp_) + (row + (kOfValues ? kDecodeKeys : 0)) * Traits::kPitch;
  }
  template <bool kOfValues>
  RL_DEVICE std::byte* row_in_cache(KeyPlace place, int row) const {
    const Matrix& cache = kOfValues ? problem_.v : problem_.k;
    return cache.data +
           2 * (place.batch * cache.batch_strides.outer + work_.kv_head * cache.batch_strides.inner +
                (place.row + row) * cache.row_stride);
  }

  // Rows that are not cached keys become zeros, since a probability of zero would not cancel a NaN.
  template <bool kOfValues>
  RL_DEVICE void load(int key) const {
    __syncwarp();
    if (key <= newest_) {
      const int own_row = lane_ / Traits::kVectors;
      const int byte = lane_ % Traits::kVectors * 16;
      const std::byte* source = row_in_cache<kOfValues>(place_, own_row) + byte;
      const int64_t stride = 2 * kRowsAtOnce * (kOfValues ? problem_.v : problem_.k).row_stride;
      const uint32_t target = ptx::shared_address(row_in_stage<kOfValues>(own_row) + byte);
      const auto cached = static_cast<uint32_t>(byte < 2 * problem_.head_dim ? newest_ - oldest_ : 0);
#pragma unroll
      for (int row = 0; row < kDecodeKeys; row += kRowsAtOnce, source += stride)
        ptx::copy_16_bytes(target + row * Traits::kPitch, source,
                           static_cast<uint32_t>(key + own_row + row - oldest_) < cached ? 16 : 0);
    }
    ptx::commit_copied_words();
  }

  // Waits for a chunk. If the new token belongs to it, its row goes to the stage and to the cache.
  template <bool kOfValues>
  RL_DEVICE void receive(KeyPlace place) const {
    ptx::wait_for_copied_words<1>();
    __syncwarp();
    const int row = newest_ - key_;
    if (row >= kDecodeKeys) return;
    if (const int byte = 16 * lane_; byte < 2 * problem_.head_dim) {
      const auto vector = read_at<uint4>(Traits::new_row(kDecodeHeads + (kOfValues ? 1 : 0)) + byte);
      write_at(row_in_stage<kOfValues>(row) + byte, vector);
      if (work_.writes_cache) write_at(row_in_cache<kOfValues>(place, row) + byte, vector);
    }
    __syncwarp();
  }

  // The address that this lane gives ldmatrix, for the first 16 columns of all the chunk's rows.
  template <bool kOfValues>
  RL_DEVICE uint32_t fragment_address() const {
    return ptx::shared_address(row_in_stage<kOfValues>(lane_ % 8 + lane_ / 16 * 8) + lane_ / 8 % 2 * 16);
  }

  // scores[2 j + c] is for head lane / 4, and key 8 j + 2 (lane % 4) + c.
  RL_DEVICE void multiply_keys(float (&scores)[4]) const {
    const uint32_t queries = ptx::shared_address(Traits::new_row(lane_ % 8) + lane_ / 8 * 16);
    float dots[2][4] = {};
#pragma unroll
    for (int column = 0; column < Traits::kColumns; column += 32) {
      uint32_t q[4];
      ptx::load_matrices(queries + 2 * column, q);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t k[4];
        ptx::load_matrices(fragment_address<false>() + 2 * column + 32 * half, k);
#pragma unroll
        for (int j = 0; j < 2; ++j)
          ptx::warp_mma<Traits::kDtype>(dots[j], {q[2 * half], 0, q[2 * half + 1], 0}, k[2 * j],
                                        k[2 * j + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = key_ + i / 2 * 8 + lane_ % 4 * 2 + i % 2;
      scores[i] = key >= oldest_ && key <= newest_ ? problem_.capped_score(dots[i / 2][i % 2]) : kNoScore;
    }
  }

  // Returns the factor for what the head has added up so far.
  RL_DEVICE static float exponentiate(float (&scores)[4], SoftmaxTotal& total) {
    float most = fmaxf(total.most, fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
    most = fmaxf(most, __shfl_xor_sync(~0U, most, 1));
    most = fmaxf(most, __shfl_xor_sync(~0U, most, 2));
    const float factor = share_of<ptx::FastMath>(total.most, most);
    total = {most, total.sum * factor};
#pragma unroll
    for (float& score : scores) {
      score = share_of<ptx::FastMath>(score, most);
      total.sum += score;
    }
    return factor;
  }

  // acc[j][2 h + c] is for head 2 (lane % 4) + c, and column 16 j + 8 h + lane / 4.
  RL_DEVICE void multiply_values(const float (&shares)[4], float factor,
                                 float (&acc)[Traits::kColumns / 16][4]) const {
    const float factors[] = {__shfl_sync(~0U, factor, lane_ % 4 * 8),
                             __shfl_sync(~0U, factor, lane_ % 4 * 8 + 4)};
    const uint32_t pairs[] = {ptx::round_pair<Traits::kDtype>(shares[0], shares[1]),
                              ptx::round_pair<Traits::kDtype>(shares[2], shares[3])};
#pragma unroll
    for (int j = 0; j < Traits::kColumns / 16; ++j) {
      uint32_t v[4];
      ptx::load_matrices_transposed(fragment_address<true>() + 32 * j, v);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[j][i] *= factors[i % 2];
      ptx::warp_mma<Traits::kDtype>(acc[j], v, pairs[0], pairs[1]);
    }
  }

  const AttentionProblem& problem_;
  const DecodeWork& work_;
  const int warp_ = ptx::warp_index();
  const int lane_ = ptx::lane_index();
  const int step_;
  const int newest_;  // The new token's key, or -1 in a sequence of length 0.
  const int oldest_;
  int key_;           // The first of the chunk.
  KeyPlace place_{};  // Of the chunk that was looked up last.
};

}  // namespace ridgeline::gpu
