// Attention's epilogue: writes a thread's accumulators to the result, or to where the KV splits are merged.
#pragma once

#include <type_traits>

#include "backend/cuda/common/attention/online_softmax.cuh"

namespace ridgeline::gpu {

template <class Traits>
class ResultWriter {
 public:
  using Accumulators = typename Traits::Accumulators;

  // The accumulators hold the result's columns from `first_column` on.
  RL_DEVICE ResultWriter(const AttentionParams& params, const ThreadPlace& place, int first_column = 0)
      : params_(params), problem_(params.problem), place_(place), first_column_(first_column) {}

  // The whole warp must call this. `Reduction` merges KV splits within a cluster, and is void where that
  // cannot happen.
  template <class Reduction = void>
  RL_DEVICE void write(const AttentionWork& shared_work, const RowTotals& totals, Accumulators& acc) const {
    const AttentionWork work = shared_work;
    Row rows[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [query, head] = params_.scheduler.row_of(work, place_.row(h));
      rows[h] = {work.batch, head, work.first_query + query, query < work.queries, totals.whole(h)};
    }
    if (Traits::kTakesMask && params_.needs_repair != nullptr) ask_for_repair(rows, acc);
    if (params_.partial.parts != nullptr && !work.is_whole) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float4* part = params_.partial.of(params_.scheduler.number_of_row(problem_, work, place_.row(h))) +
                       work.split * Traits::kPartQuads;
        write_part(rows[h], acc, h, [&](int quad, float4 values) { part[quad] = values; });
      }
      return;
    }
    if constexpr (!std::is_void_v<Reduction>) {
      if (params_.merges_in_cluster) {
        const Reduction reduction(params_);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const auto slot = reduction.slot(rows[h].valid ? place_.row(h) : 0, work.split);
          write_part(rows[h], acc, h, [&](int quad, float4 values) { slot.store(quad, values); });
        }
        return reduction.merge(work);
      }
    }
    float factors[] = {ptx::FastMath::reciprocal(rows[0].total.sum),
                       ptx::FastMath::reciprocal(rows[1].total.sum)};
    if (problem_.sinks.present() || problem_.log_sum_exp.present() ||
        ptx::any_lane(rows[0].total.sum == 0 || rows[1].total.sum == 0)) {
#pragma unroll
      for (int h = 0; h < 2; ++h) factors[h] = finish_general_row(rows[h], acc, h);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) write_final(rows[h], factors[h], acc, h);
  }

 private:
  static constexpr int kColumnGroups =
      Traits::kHeadDimV / 8;  // A thread holds two columns in each group of eight.

  struct Row {
    int batch;
    int head;
    int query;
    bool valid;
    SoftmaxTotal total;

    template <class Element>
    RL_DEVICE Element* in(const Matrix& matrix) const {
      return reinterpret_cast<Element*>(matrix.data) + batch * matrix.batch_strides.outer +
             head * matrix.batch_strides.inner + query * matrix.row_stride;
    }
  };

  // A hidden key's infinity or NaN in V makes a NaN, here or when splits are merged.
  RL_DEVICE void ask_for_repair(const Row (&rows)[2], const Accumulators& acc) const {
    float zeros[2] = {};
#pragma unroll
    for (int i = 0; i < Traits::kHeadDimV / 2; ++i) zeros[half_of(i)] = fmaf(acc[i], 0, zeros[half_of(i)]);
    if ((rows[0].valid && zeros[0] != 0) || (rows[1].valid && zeros[1] != 0)) *params_.needs_repair = 1;
  }

  // Writes this split's partial result of a row. `store(quad, values)` must write one quad of it.
  template <class Store>
  RL_DEVICE void write_part(const Row& row, const Accumulators& acc, int h, Store&& store) const {
    if (!row.valid) return;
    const int own = place_.lane % 4;
#pragma unroll
    for (int group = 0; group < kColumnGroups; group += 2) {
      const int first = 4 * group + 2 * h;
      const int second = group + 1 < kColumnGroups ? first + 4 : first;
      store(first_column_ / 4 + 2 * group + own,
            float4{acc[first], acc[first + 1], acc[second], acc[second + 1]});
    }
    if (own < kTotalQuads && first_column_ == 0)
      store(Traits::kPartQuads - 1 - own, float4{row.total.most, row.total.sum, 0, 0});
  }

  // Handles sinks, the log-sum-exp and rows with no keys, and returns the factor for the row's accumulators.
  // For a row with keys and no sink, the factor has the same bits as the row sum's reciprocal.
  RL_DEVICE float finish_general_row(const Row& row, Accumulators& acc, int h) const {
    const SoftmaxEnd end = finish_softmax<ptx::FastMath>(row.total, problem_.sink_of(row.head));
    if (row.valid && problem_.log_sum_exp.present() && first_column_ + place_.first_column() == 0)
      *row.template in<float>(problem_.log_sum_exp) = end.log_sum_exp;
#pragma unroll
    for (int i = 0; i < Traits::kHeadDimV / 2; ++i) {
      if (half_of(i) == h && end.factor == 0) acc[i] = 0;
    }
    return end.factor;
  }

  // Neighbouring lanes trade pairs of columns, so that a row's stores fill whole sectors.
  RL_DEVICE void write_final(const Row& row, float factor, const Accumulators& acc, int h) const {
    const auto pair = [&](int group) {
      return ptx::round_pair<Traits::kDtype>(acc[4 * group + 2 * h] * factor,
                                             acc[4 * group + 2 * h + 1] * factor);
    };
    auto* first = row.template in<uint16_t>(problem_.out) + first_column_;
    const int columns = row.valid ? problem_.head_dim_v - first_column_ : 0;
    const bool odd = place_.lane % 2 != 0;
    const int column = (odd ? 8 : 0) + place_.lane % 4 / 2 * 4;
#pragma unroll
    for (int group = 0; group + 1 < kColumnGroups; group += 2) {
      const uint32_t own[] = {pair(group), pair(group + 1)};
      const uint32_t traded = __shfl_xor_sync(~0U, odd ? own[0] : own[1], 1);
      if (8 * group < columns - column)
        *reinterpret_cast<uint2*>(first + column + 8 * group) = {odd ? traded : own[0],
                                                                 odd ? own[1] : traded};
    }
    if (const int last = 8 * (kColumnGroups - 1) + place_.first_column();
        kColumnGroups % 2 != 0 && last < columns)
      *reinterpret_cast<uint32_t*>(first + last) = pair(kColumnGroups - 1);
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const ThreadPlace place_;
  const int first_column_;
};

}  // namespace ridgeline::gpu
