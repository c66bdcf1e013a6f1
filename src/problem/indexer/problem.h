// The logits with which DeepSeek's sparse attention chooses its keys:
//
//   out[query, key] = sum over heads of weights[query, head] * relu(q[query, head] . k[key])
#pragma once

#include "core/matrix.h"
#include "problem/attention/paging.h"

namespace ridgeline {

// The outer batch axis of q, the weights and the result is the sequence, and q's inner one is the head. With
// pages, the outer batch axis of k and its scales is the page.
struct IndexerProblem {
  int sequences = 0;
  int queries = 0;  // In each sequence.
  int heads = 0;
  int head_dim = 0;
  int keys = 0;     // The rows of k, or with pages the capacity of a row of the page table.
  int columns = 0;  // Of the result.
  Matrix q;         // Plain, or FP8 with no scales.
  Matrix k;
  Matrix k_scales;  // Optional: one for each key.
  Matrix weights;
  Matrix out;
  // Each query's range of keys, as [sequences, queries]. Without `starts`, every range begins at 0.
  Indices starts;
  Indices ends;
  Paging paging;             // It has no lengths.
  bool from_starts = false;  // Whether a query's first key, and not key 0, is in column 0.
  bool fills = true;  // Whether columns outside a query's range get -inf. Otherwise they are not written.

  // Key j of this range is in column j - shift.
  struct Range {
    int begin;
    int end;
    int shift;
  };
  RL_HOST_DEVICE Range range_of(int sequence, int query) const {
    const int begin = starts.present() ? clamped_index(starts.at(sequence, query), keys) : 0;
    const int shift = from_starts ? begin : 0;
    const int end = clamped_index(ends.at(sequence, query), smaller(keys, shift + columns));
    return {smaller(begin, end), end, shift};
  }

  RL_HOST_DEVICE KeyPlace place_of(int sequence, int key) const {
    return paging.present() ? paging.place_of(sequence, key) : KeyPlace{0, key};
  }
};

template <class Visit>
void for_each_address(IndexerProblem& problem, Visit&& visit) {
  auto& [sequences, queries, heads, head_dim, keys, columns, q, k, k_scales, weights, out, starts, ends,
         paging, from_starts, fills] = problem;
  for (Matrix* matrix : {&q, &k, &k_scales, &weights, &out}) visit(matrix->data);
  for (Indices* array : {&starts, &ends, &paging.table, &paging.lengths}) visit(array->data);
}

}  // namespace ridgeline
