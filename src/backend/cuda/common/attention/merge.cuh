// Merges the partial results of a row's KV splits, and stores the row.
#pragma once

#include "backend/cuda/common/attention/params.h"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {

struct ResultRow {
  BatchIndex batch;
  int query;
};

// The merged softmax state and accumulators of one quad: four columns of a row.
struct MergedQuad {
  SoftmaxTotal total;
  float weighted[4] = {};

  // Adds the splits in order. A thread issues the loads of kInFlight splits before it waits for any.
  template <int kInFlight>
  RL_DEVICE void add(const float4* parts, int splits, int part_quads, int quad) {
#pragma unroll 1
    for (int split = 0; split < splits; split += kInFlight) {
      SoftmaxTotal totals[kInFlight];
      float4 acc[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, parts += part_quads) {
        if (split + i >= splits) continue;
        const float2 found = *reinterpret_cast<const float2*>(parts + part_quads - 1);
        totals[i] = SoftmaxTotal{found.x, found.y};
        acc[i] = parts[quad];
      }
      float row_max = total.most;
#pragma unroll
      for (const SoftmaxTotal& part : totals) row_max = fmaxf(row_max, part.most);
      const float rescale = share_of<ptx::FastMath>(total.most, row_max);
      total = {row_max, total.sum * rescale};
#pragma unroll
      for (float& sum : weighted) sum *= rescale;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float share = share_of<ptx::FastMath>(totals[i].most, row_max);
        const float part[] = {acc[i].x, acc[i].y, acc[i].z, acc[i].w};
        total.sum = fmaf(totals[i].sum, share, total.sum);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          weighted[j] = totals[i].sum == 0 ? weighted[j] : fmaf(part[j], share, weighted[j]);
      }
    }
  }

  template <Dtype kDtype>
  RL_DEVICE void store(const AttentionProblem& problem, ResultRow row, int quad, float sink) const {
    const SoftmaxEnd end = finish_softmax<ptx::FastMath>(total, sink);
    const Matrix& out = problem.out;
    auto* first = reinterpret_cast<uint16_t*>(out.data) + row.batch.outer * out.batch_strides.outer +
                  row.batch.inner * out.batch_strides.inner + row.query * out.row_stride;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const int column = quad / 4 * 16 + quad % 4 * 2 + j * 4;
      const uint32_t pair =
          ptx::round_pair<kDtype>(end.result_of(weighted[j]), end.result_of(weighted[j + 1]));
      uint16_t* own = first + column * out.column_stride;
      if (column + 1 < problem.head_dim_v && out.column_stride == 1 &&
          reinterpret_cast<uintptr_t>(own) % 4 == 0) {
        *reinterpret_cast<uint32_t*>(own) = pair;
        continue;
      }
      if (column < problem.head_dim_v) *own = static_cast<uint16_t>(pair);
      if (column + 1 < problem.head_dim_v) own[out.column_stride] = static_cast<uint16_t>(pair >> 16);
    }
    if (quad == 0 && problem.log_sum_exp.present())
      write_at(problem.log_sum_exp.address(row.batch, row.query, 0), end.log_sum_exp);
  }
};

}  // namespace ridgeline::gpu
