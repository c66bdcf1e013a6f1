// The problems that attention is lowered to, over dense, packed (varlen) or paged sequences.
#pragma once

#include <array>

#include "core/matrix.h"
#include "core/softmax.h"
#include "problem/attention/paging.h"

namespace ridgeline {

// The limit on sequence lengths, head sizes and window sizes, so that the sum of three fits an int.
inline constexpr int kLongestAttentionAxis = 1 << 29;

struct Sequence {
  int batch;  // The batch index in q and the results, and in k and v unless they are paged.
  int table_row;
  int first_query;
  int queries;
  int first_key;
  int keys;
};

// The inner batch axis of each matrix is the head. A query attends to a sliding window of keys, from `left`
// before its position to `right` after it.
struct AttentionProblem {
  int sequences = 0;
  int heads = 0;
  int kv_heads = 0;
  int queries = 0;  // The rows of each of q's matrices.
  int keys = 0;     // The rows of each of k's, or with pages the capacity of a row of the page table.
  int head_dim = 0;
  int head_dim_v = 0;
  int left = kLongestAttentionAxis;
  int right = kLongestAttentionAxis;
  // If set, the last query's position is the last key's (bottom-right alignment). Otherwise the first query's
  // position is 0.
  bool aligns_ends = false;
  float scale = 1;
  float softcap = 0;
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix out;
  Matrix log_sum_exp;
  Matrix mask;  // Has shape [queries, keys], and is either bool or added to the scores.
  Matrix sinks;
  // An operand in FP8 has a scale for each row, which may be broadcast. Only a paged cache is in FP8, unless
  // the back end fuses the problem.
  Matrix q_scales;
  Matrix k_scales;
  Matrix v_scales;
  // The `starts` that a BoundsProblem wrote, if sequences are packed one after another in one matrix. The
  // first and last sequences are then padding: they cover the rows outside the caller's sequences, and have
  // no keys.
  Indices query_starts;
  Indices key_starts;
  Paging paging;

  RL_HOST_DEVICE bool packed() const { return query_starts.present(); }
  // Whether the rows next to a sequence's keys may belong to something else.
  RL_HOST_DEVICE bool ragged() const { return packed() || paging.present(); }
  RL_HOST_DEVICE int batches() const { return packed() ? 1 : sequences; }

  RL_HOST_DEVICE static int start_of(const Indices& starts, int index) {
    return read_at<int32_t>(starts.data + index * int64_t{sizeof(int32_t)});
  }

  RL_HOST_DEVICE Sequence sequence(int index) const {
    Sequence found{index, index, 0, queries, 0, keys};
    if (packed()) {
      const int first = start_of(query_starts, index);
      found = {0, index - 1, first, start_of(query_starts, index + 1) - first, 0, 0};
      if (index == 0 || index == sequences - 1) return found;
    }
    if (paging.present()) {
      found.keys = clamped_index(paging.lengths[found.table_row], keys);
    } else if (packed()) {
      found.first_key = start_of(key_starts, index);
      found.keys = start_of(key_starts, index + 1) - found.first_key;
    }
    return found;
  }

  RL_HOST_DEVICE KeyPlace place_of(int batch, int table_row, int key) const {
    return paging.present() ? paging.place_of(table_row, key) : KeyPlace{batch, key};
  }

  RL_HOST_DEVICE float capped_score(float dot) const {
    return softcap > 0 ? softcap * tanhf(dot * scale / softcap) : dot * scale;
  }
  // A key that is masked out scores -inf, even if its dot product with the query is NaN.
  RL_HOST_DEVICE float masked_score(float score, BatchIndex batch, int query, int key) const {
    const float added = mask_entry(mask.address(batch, query, key), mask.dtype);
    return added == kNoScore ? kNoScore : score + added;
  }
  // What an entry of a mask adds to its score.
  RL_HOST_DEVICE static float mask_entry(const std::byte* address, Dtype dtype) {
    if (dtype == Dtype::kBool) return read_at<uint8_t>(address) != 0 ? 0.0F : kNoScore;
    return upcast(load_bits(address, dtype), dtype);
  }
  RL_HOST_DEVICE float sink_of(int head) const {
    return sinks.present() ? sinks.load({0, head}, 0, 0) : kNoScore;
  }
};

// Whether all of a sequence's keys share one scale in each head.
inline bool has_one_scale_a_head(const Matrix& scales, bool paged) {
  return scales.row_stride == 0 && (!paged || scales.batch_strides.outer == 0);
}

template <class Visit>
void for_each_address(AttentionProblem& problem, Visit&& visit) {
  auto& [sequences, heads, kv_heads, queries, keys, head_dim, head_dim_v, left, right, aligns_ends, scale,
         softcap, q, k, v, out, log_sum_exp, mask, sinks, q_scales, k_scales, v_scales, query_starts,
         key_starts, paging] = problem;
  for (Matrix* matrix : {&q, &k, &v, &out, &log_sum_exp, &mask, &sinks, &q_scales, &k_scales, &v_scales})
    visit(matrix->data);
  auto& [table, lengths, page_count, page_shift, in_use] = paging;
  for (Indices* array : {&query_starts, &key_starts, &table, &lengths}) visit(array->data);
}

// Sanitises the caller's cumulative sequence lengths (cu_seqlens). It writes `starts` as dense int32: 0, then
// each entry of `given`, clamped to lie between the entry before it and `rows`, and then `rows`.
struct BoundsProblem {
  struct Side {
    Indices given;
    Indices starts;
    int rows = 0;
  };

  int count = 0;  // The number of entries in `given`.
  Side queries;
  Side keys;  // Absent with a paged KV cache.
};

template <class Visit>
void for_each_address(BoundsProblem& problem, Visit&& visit) {
  auto& [count, queries, keys] = problem;
  for (BoundsProblem::Side* side : {&queries, &keys}) {
    auto& [given, starts, rows] = *side;
    for (Indices* array : {&given, &starts}) visit(array->data);
  }
}

}  // namespace ridgeline
