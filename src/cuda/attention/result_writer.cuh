// Takes a thread's sums to the result, or to the workspace for the merge.
#pragma once

#include "cuda/attention/online_softmax.cuh"

namespace ridgeline::gpu {

template <class Traits>
class ResultWriter {
 public:
  using Sums = typename Traits::Sums;

  RL_DEVICE ResultWriter(const AttentionParams& params, const ThreadPlace& place)
      : params_(params), problem_(params.problem), place_(place) {}

  // The whole warp calls this.
  RL_DEVICE void write(const AttentionWork& work, const RowTotals& totals, const Sums& sums) const {
    const auto row = [&](int h) {
      const auto [query, head] = params_.scheduler.row_of(work, place_.row(h));
      return Row{work.batch, head, work.first_query + query, query < work.queries,
                 totals.whole(h, params_.score_unit)};
    };
    if (params_.partial.sums != nullptr) {
#pragma unroll
      for (int h = 0; h < 2; ++h) write_partial(row(h), work.split, sums, h);
    } else {
#pragma unroll
      for (int h = 0; h < 2; ++h) write_final(row(h), sums, h);
    }
  }

 private:
  static constexpr int kRuns = Traits::kValueDepth / 8;  // Of columns, in each of which a thread has two.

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

  RL_DEVICE void write_partial(const Row& row, int split, const Sums& sums, int h) const {
    if (!row.valid) return;
    const PartialResults& partial = params_.partial;
    const int64_t index = partial.first_of(problem_, {row.batch, row.head}, row.query) + split;
    if (place_.first_column() == 0) partial.totals[index] = row.total;
    auto* pairs =
        reinterpret_cast<float2*>(partial.sums + index * Traits::kValueDepth + place_.first_column());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) pairs[4 * run] = {sums[4 * run + 2 * h], sums[4 * run + 2 * h + 1]};
  }

  // Neighbouring lanes trade pairs of columns, so that a row's stores fill whole sectors.
  RL_DEVICE void write_final(const Row& row, const Sums& sums, int h) const {
    const SoftmaxEnd end = finish_softmax<ptx::FastMath>(row.total, problem_.sink_of(row.head));
    if (row.valid && problem_.log_sum_exp.present() && place_.first_column() == 0)
      *row.template in<float>(problem_.log_sum_exp) = end.log_sum_exp;
    const auto pair = [&](int run) {
      const uint32_t bits = ptx::round_pair<Traits::kDtype>(sums[4 * run + 2 * h] * end.factor,
                                                            sums[4 * run + 2 * h + 1] * end.factor);
      return end.factor == 0 ? 0 : bits;
    };
    auto* first = row.template in<uint16_t>(problem_.out);
    const int columns = row.valid ? problem_.value_depth : 0;
    const bool odd = place_.lane % 2 != 0;
    const int column = (odd ? 8 : 0) + place_.lane % 4 / 2 * 4;
#pragma unroll
    for (int run = 0; run + 1 < kRuns; run += 2) {
      const uint32_t own[] = {pair(run), pair(run + 1)};
      const uint32_t traded = __shfl_xor_sync(~0U, odd ? own[0] : own[1], 1);
      if (8 * run < columns - column)
        *reinterpret_cast<uint2*>(first + column + 8 * run) = {odd ? traded : own[0], odd ? own[1] : traded};
    }
    if (const int last = 8 * (kRuns - 1) + place_.first_column(); kRuns % 2 != 0 && last < columns)
      *reinterpret_cast<uint32_t*>(first + last) = pair(kRuns - 1);
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const ThreadPlace& place_;
};

}  // namespace ridgeline::gpu
