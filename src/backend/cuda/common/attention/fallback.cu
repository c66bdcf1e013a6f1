// The fallback attention kernel, which uses online softmax and no tensor cores.
#include "backend/cuda/common/attention/fallback.h"

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "problem/attention/scheduler.h"

namespace ridgeline::gpu {
namespace {

// A warp computes kOwnRows of the tile's rows. In each row, a lane has two of a KV block's keys and eight of
// the result's columns.
constexpr int kLanes = 32;
constexpr int kThreads = 256;
constexpr int kOwnRows = 4;
constexpr int kRows = kThreads / kLanes * kOwnRows;
constexpr int kOwnKeys = 2;
constexpr int kKeys = kOwnKeys * kLanes;
constexpr int kOwnColumns = 8;
constexpr int kColumns = kOwnColumns * kLanes;  // A larger head_dim_v takes several passes over the keys.
constexpr int kHeadDimChunk = 32;
constexpr int kValuesAtOnce = 16;
static_assert(kColumns == kThreads && kHeadDimChunk == kLanes);

struct FallbackParams {
  AttentionProblem problem;
  AttentionScheduler scheduler;
  const int* needs_repair;  // Null unless the launch is a repair.
};

struct SourceRow {
  const std::byte* values;  // Null if the row is absent.
  float scale;
};

// The padding avoids bank conflicts between a warp's stores.
struct Shared {
  alignas(16) float queries[kHeadDimChunk][kRows + kOwnRows];
  alignas(16) float weights[kKeys][kRows + kOwnRows];
  float keys[kHeadDimChunk][kKeys + 1];
  float values[kValuesAtOnce][kColumns];
  SourceRow query_rows[kRows];
  SourceRow key_rows[kKeys];
  SourceRow value_rows[kKeys];
  bool warp_has_rows[kThreads / kLanes];
};

RL_DEVICE SourceRow source_row(const Matrix& values, const Matrix& scales, BatchIndex batch, int row) {
  return {values.address(batch, row, 0), scales.present() ? scales.load(batch, row, 0) : 1.0F};
}

RL_DEVICE float load_or_zero(const Matrix& matrix, const SourceRow& row, int column, int columns) {
  if (row.values == nullptr || column >= columns) return 0;
  const std::byte* address = row.values + column * matrix.column_stride * size_of(matrix.dtype);
  if (!is_float8(matrix.dtype)) return upcast(load_bits(address, matrix.dtype), matrix.dtype);
  const uint32_t code = read_at<uint8_t>(address);
  return row.scale * (matrix.dtype == Dtype::kFloat8E4m3 ? E4m3::upcast(code) : E5m2::upcast(code));
}

template <class Combine>
RL_DEVICE float over_lanes(float value, Combine&& combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

class PlainTile {
 public:
  RL_DEVICE PlainTile(const FallbackParams& params, const AttentionWork& work, Shared& shared)
      : params_(params), problem_(params.problem), work_(work), shared_(shared) {}

  RL_DEVICE void run() {
    if (!find_queries()) return;
    for (int first_column = 0; first_column == 0 || first_column < problem_.head_dim_v;
         first_column += kColumns) {
      SoftmaxTotal totals[kOwnRows];
      float acc[kOwnRows][kOwnColumns] = {};
      for (int block = work_.block_begin; block < work_.block_end; ++block) {
        find_keys(block);
        float scores[kOwnRows][kOwnKeys] = {};
        multiply_keys(scores);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) softmax_step(first_row_ + i, block, scores[i], totals[i], acc[i]);
        multiply_values(first_column, acc);
      }
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) store(first_row_ + i, first_column, totals[i], acc[i]);
    }
  }

 private:
  // Returns a bit for each of the warp's rows that must be computed. Eight lanes check each row for NaNs, so
  // that all loads are in flight together.
  RL_DEVICE unsigned wanted_rows() const {
    constexpr int kRowLanes = kLanes / kOwnRows;
    constexpr int kVectorLength = 8;
    const auto [query, head] = params_.scheduler.row_of(work_, first_row_ + lane_ / kRowLanes);
    bool wanted = query < work_.queries && params_.needs_repair == nullptr;
    const int columns = query < work_.queries && !wanted ? problem_.head_dim_v : 0;
    for (int column = lane_ % kRowLanes * kVectorLength; column < columns;
         column += kRowLanes * kVectorLength) {
      float values[kVectorLength];
      load_vector(
          problem_.out,
          {{work_.batch, head}, work_.first_query + query, column, min(columns - column, kVectorLength)},
          values);
#pragma unroll
      for (const float value : values) wanted |= std::isnan(value);
    }
    const unsigned lanes = __ballot_sync(~0U, wanted);
    unsigned rows = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      rows |= (lanes >> i * kRowLanes) % (1U << kRowLanes) != 0 ? 1U << i : 0;
    return rows;
  }

  // Finds the addresses of the query rows, and returns whether any row of the tile must be computed.
  RL_DEVICE bool find_queries() {
    wanted_ = wanted_rows();
    __syncthreads();
    if (lane_ < kOwnRows) {
      const auto [query, head] = params_.scheduler.row_of(work_, first_row_ + lane_);
      shared_.query_rows[first_row_ + lane_] =
          wants(first_row_ + lane_)
              ? source_row(problem_.q, problem_.q_scales, {work_.batch, head}, work_.first_query + query)
              : SourceRow{};
    }
    if (lane_ == 0) shared_.warp_has_rows[first_row_ / kOwnRows] = wanted_ != 0;
    __syncthreads();
    bool any = false;
    for (const bool has_rows : shared_.warp_has_rows) any |= has_rows;
    return any;
  }
  RL_DEVICE bool wants(int row) const { return (wanted_ >> row % kOwnRows & 1) != 0; }

  RL_DEVICE void find_keys(int block) const {
    __syncthreads();
    if (const auto row = static_cast<int>(threadIdx.x); row < kKeys) {
      shared_.key_rows[row] = shared_.value_rows[row] = {};
      if (const int key = block * kKeys + row; work_.reaches(key)) {
        const auto place = problem_.place_of(work_.batch, work_.table_row, work_.first_key + key);
        shared_.key_rows[row] =
            source_row(problem_.k, problem_.k_scales, {place.batch, work_.kv_head}, place.row);
        shared_.value_rows[row] =
            source_row(problem_.v, problem_.v_scales, {place.batch, work_.kv_head}, place.row);
      }
    }
  }

  RL_DEVICE void multiply_keys(float (&scores)[kOwnRows][kOwnKeys]) const {
    for (int first = 0; first < problem_.head_dim; first += kHeadDimChunk) {
      __syncthreads();
#pragma unroll
      for (int row = first_row_; row < first_row_ + kOwnRows; ++row) {
        shared_.queries[lane_][row] =
            load_or_zero(problem_.q, shared_.query_rows[row], first + lane_, problem_.head_dim);
#pragma unroll
        for (int j = 0; j < kKeys; j += kRows)
          shared_.keys[lane_][row + j] =
              load_or_zero(problem_.k, shared_.key_rows[row + j], first + lane_, problem_.head_dim);
      }
      __syncthreads();
#pragma unroll 8
      for (int step = 0; step < kHeadDimChunk; ++step) {
#pragma unroll
        for (int i = 0; i < kOwnRows * kOwnKeys; ++i) {
          float& score = scores[i / kOwnKeys][i % kOwnKeys];
          score = fmaf(shared_.queries[step][first_row_ + i / kOwnKeys],
                       shared_.keys[step][i % kOwnKeys * kLanes + lane_], score);
        }
      }
    }
  }

  // One online softmax step for a row. `total.sum` holds only this lane's share of the row sum.
  RL_DEVICE void softmax_step(int row, int block, float (&scores)[kOwnKeys], SoftmaxTotal& total,
                              float (&acc)[kOwnColumns]) const {
    const auto [query, head] = params_.scheduler.row_of(work_, row);
    const auto [begin, end] = work_.keys_of(problem_, query);
    float row_max = total.most;
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      const int key = block * kKeys + j * kLanes + lane_;
      const bool seen = wants(row) && key >= begin && key < end;
      scores[j] = seen ? problem_.capped_score(scores[j]) : kNoScore;
      if (seen && problem_.mask.present())
        scores[j] = problem_.masked_score(scores[j], {work_.batch, head}, work_.first_query + query, key);
      row_max = fmaxf(row_max, scores[j]);
    }
    row_max = over_lanes(row_max, [](float first, float second) { return fmaxf(first, second); });
    const float rescale = share_of<LibraryMath>(total.most, row_max);
    total = {row_max, total.sum * rescale};
#pragma unroll
    for (float& sum : acc) sum *= rescale;
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      const float weight = expf(scores[j] - pivot_for(row_max));
      shared_.weights[j * kLanes + lane_][row] = weight;
      total.sum += weight;
    }
  }

  RL_DEVICE void multiply_values(int first_column, float (&acc)[kOwnRows][kOwnColumns]) const {
    const auto own = static_cast<int>(threadIdx.x);
    for (int first = 0; first < kKeys; first += kValuesAtOnce) {
      __syncthreads();
#pragma unroll 8
      for (int key = 0; key < kValuesAtOnce; ++key)
        shared_.values[key][own] = load_or_zero(problem_.v, shared_.value_rows[first + key],
                                                first_column + own, problem_.head_dim_v);
      __syncthreads();
#pragma unroll 2
      for (int key = 0; key < kValuesAtOnce; ++key) {
#pragma unroll
        for (int i = 0; i < kOwnRows * kOwnColumns; ++i) {
          const float weight = shared_.weights[first + key][first_row_ + i / kOwnColumns];
          const float value = shared_.values[key][i % kOwnColumns * kLanes + lane_];
          float& sum = acc[i / kOwnColumns][i % kOwnColumns];
          if (weight != 0) sum = fmaf(weight, value, sum);
        }
      }
    }
  }

  RL_DEVICE void store(int row, int first_column, SoftmaxTotal total, const float (&acc)[kOwnColumns]) const {
    if (!wants(row)) return;
    const auto [query, head] = params_.scheduler.row_of(work_, row);
    total.sum = over_lanes(total.sum, [](float first, float second) { return first + second; });
    const SoftmaxEnd end = finish_softmax<LibraryMath>(total, problem_.sink_of(head));
    if (lane_ == 0 && problem_.log_sum_exp.present())
      write_at(problem_.log_sum_exp.address({work_.batch, head}, work_.first_query + query, 0),
               end.log_sum_exp);
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      if (const int column = first_column + j * kLanes + lane_; column < problem_.head_dim_v)
        problem_.out.store({work_.batch, head}, work_.first_query + query, column, end.result_of(acc[j]));
    }
  }

  const FallbackParams& params_;
  const AttentionProblem& problem_;
  const AttentionWork& work_;
  Shared& shared_;
  const int lane_ = static_cast<int>(threadIdx.x % kLanes);
  const int first_row_ = static_cast<int>(threadIdx.x / kLanes * kOwnRows);
  unsigned wanted_ = 0;  // A bit for each of the warp's rows.
};

__global__ void __launch_bounds__(kThreads, 2)
    plain_attention(const __grid_constant__ FallbackParams params) {
  __shared__ Shared shared;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (params.needs_repair != nullptr && *params.needs_repair == 0) return;
  for (auto step = static_cast<int>(blockIdx.x); step < params.scheduler.steps();
       step += static_cast<int>(gridDim.x)) {
    params.scheduler.for_each_item(params.problem, step,
                                   [&](const AttentionWork& work) __attribute__((always_inline)) {
                                     PlainTile(params, work, shared).run();
                                   });
  }
}

void launch_plain(const Queue& queue, const AttentionProblem& problem, const int* needs_repair,
                  int sm_limit) {
  const FallbackParams params{problem, {problem, {kRows, kKeys, best_packing(problem, kRows)}}, needs_repair};
  // A repair usually has nothing to do, and a small grid finds that out sooner.
  const int blocks =
      smaller(params.scheduler.steps(), needs_repair != nullptr ? sm_limit : params.scheduler.steps());
  launch(queue, reinterpret_cast<const void*>(&plain_attention),
         {looping_grid(blocks, queue.gpu, sm_limit), kThreads}, &params);
}

}  // namespace

void launch_attention_fallback(const Queue& queue, const AttentionProblem& problem, int sm_limit) {
  launch_plain(queue, problem, nullptr, sm_limit);
}

void launch_attention_repair(const Queue& queue, const AttentionProblem& problem, const int* needs_repair,
                             int sm_limit) {
  launch_plain(queue, problem, needs_repair, sm_limit);
}

}  // namespace ridgeline::gpu
