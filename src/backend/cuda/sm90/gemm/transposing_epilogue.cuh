// The epilogue of a tall mixed tile, as core/epilogue.h defines it. A warp holds its 16 columns of the result
// transposed, and turns 32 rows at a time through a buffer of its own, so that each lane stores whole
// vectors.
#pragma once

#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/sm90/gemm/split_k.cuh"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"
#include "backend/cuda/sm90/gemm/tile_bias.cuh"

namespace ridgeline::gpu {

template <class Traits>
class TransposingEpilogue {
 public:
  RL_DEVICE TransposingEpilogue(const MixedGemmParams& params, const ConsumerWarp& warp,
                                ClusterPosition position, std::byte* shared)
      : params_(params),
        strip_(warp.index, params.epilogue),
        lane_(warp.lane),
        buffer_(shared + params.layout.store_slots + warp.index * kTransposeBytes),
        split_(params, warp, position, shared, barrier(params, warp.index, shared)) {}

  // Called by one thread of each consumer warp.
  RL_DEVICE static void initialise_barriers(const GemmParams& params, int warp, std::byte* shared) {
    if (is_split(params)) barrier(params, warp, shared).initialise(1);
  }

  RL_DEVICE static void prefetch_maps(const GemmParams& /*params*/) {}
  RL_DEVICE static int deferred_store_count() { return 1; }
  RL_DEVICE static void during_last_stage() {}
  RL_DEVICE static void before_exit() {}

  // Loads the bias of this thread's columns, and prefetches the residual into L2.
  RL_DEVICE void run_deferred_store(const WorkItem& work, int /*index*/) {
    ptx::wait_for_previous_kernel();
    const Epilogue& epilogue = params_.epilogue;
    bias_bits_[0] = bias_bits_[1] = 0;
    if (!params_.stores_vectors || !has_results(work)) return;
#pragma unroll
    for (int h = 0; h < 2 && epilogue.bias.present(); ++h) {
      const int column = work.column + min(strip_.column(lane_ / 4, h), work.valid_columns - 1);
      const Matrix& bias = strip_.is_up(h) ? epilogue.bias_up : epilogue.bias;
      bias_bits_[h] = load_bits(bias.address(work.batch(), 0, column), bias.dtype);
    }
#pragma unroll 1
    for (int row = lane_; row < work.valid_rows && epilogue.residual.present(); row += kWarpSize)
      ptx::prefetch(
          epilogue.residual.address(work.batch(), work.row + row, work.column + strip_.column(0, 0)));
  }

  RL_DEVICE void after_mainloop(const WorkItem& work, typename Traits::Accumulators& acc) {
    if (!has_results(work) || (is_split(params_) && !split_.gather(acc))) return;
    if (params_.stores_vectors) [[likely]]
      return store_vectors(work, acc);
#pragma unroll 1
    for (int chunk = 0; chunk * kChunkRows < work.valid_rows; ++chunk) store_one_by_one(work, chunk, acc);
  }

 private:
  static constexpr int kChunkRows = 32;
  // Whether there are registers to load a chunk's residual during the chunk before.
  static constexpr bool kLoadsAhead = Traits::kConsumers <= 2;
  // A thread's values of a chunk, in the order of the accumulators.
  using Values = float[kChunkRows / 2];
  // A lane moves one vector of eight columns in each half of a chunk: that of row lane / 2.
  using Vectors = uint4[2];
  static_assert(kChunkRows * kWarpRows * 2 == kTransposeBytes);

  RL_DEVICE static bool is_split(const GemmParams& params) {
    return Traits::kAllowsSplit && params.scheduler.cluster().splits > 1;
  }
  RL_DEVICE static Barrier& barrier(const GemmParams& params, int warp, std::byte* shared) {
    return reinterpret_cast<Barrier*>(shared + params.layout.warp_barriers)[warp];
  }
  RL_DEVICE bool has_results(const WorkItem& work) const { return strip_.column(0, 0) < work.valid_columns; }

  // Registers cannot be indexed, so a chunk known only at run time is found by bisection.
  template <int kFirst = 0, int kEnd = Traits::kRows / kChunkRows>
  RL_DEVICE static void select(const typename Traits::Accumulators& acc, int chunk, Values& values) {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kFirst < kMiddle) {
      chunk < kMiddle ? select<kFirst, kMiddle>(acc, chunk, values)
                      : select<kMiddle, kEnd>(acc, chunk, values);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkRows / 2; ++i) values[i] = ptx::opaque_copy(acc[kFirst * kChunkRows / 2 + i]);
    }
  }

  // A row's two vectors change places every four rows, which spreads a matrix's rows over the banks.
  RL_DEVICE std::byte* in_buffer(int row, int vector) const {
    return buffer_ + row * 32 + (vector ^ (row / 4 % 2)) * 16;
  }
  RL_DEVICE uint4& own_vector(int half) const {
    return *reinterpret_cast<uint4*>(in_buffer(16 * half + lane_ / 2, lane_ % 2));
  }
  RL_DEVICE uint32_t matrix_row(int half) const {
    return ptx::shared_address(in_buffer(16 * half + lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2));
  }

  RL_DEVICE void store_vectors(const WorkItem& work, const typename Traits::Accumulators& acc) const {
    const Epilogue& epilogue = params_.epilogue;
    const int column = strip_.column(0, lane_ % 2);
    const bool has_column = column < work.valid_columns && !strip_.is_up(lane_ % 2);
    int rows_left = has_column ? work.valid_rows - lane_ / 2 : 0;
    const auto first_of = [&](const Matrix& matrix) {
      return matrix.address(work.batch(), work.row + lane_ / 2, work.column + column);
    };
    const auto half_step = [](const Matrix& matrix) { return matrix.row_stride * kChunkRows; };
    std::byte* out = first_of(params_.out);
    const std::byte* residual = first_of(epilogue.residual);
    Vectors residuals = {};
    const auto load_residuals = [&](int rows) {
#pragma unroll
      for (int half = 0; half < 2; ++half, residual += half_step(epilogue.residual))
        residuals[half] = 16 * half < rows ? read_at<uint4>(residual) : uint4{};
    };
    if (kLoadsAhead && epilogue.residual.present()) load_residuals(rows_left);
    // Adding -0 changes no value, not even a zero's sign.
    float biases[2] = {-0.0F, -0.0F};
#pragma unroll
    for (int h = 0; h < 2 && epilogue.bias.present(); ++h)
      biases[h] = epilogue.bias_scale * upcast(bias_bits_[h], epilogue.bias.dtype);

#pragma unroll 1
    for (int chunk = 0; chunk * kChunkRows < work.valid_rows; ++chunk, rows_left -= kChunkRows) {
      Values values;
      select(acc, chunk, values);
#pragma unroll
      for (int i = 0; i < kChunkRows / 2; ++i) values[i] = values[i] * epilogue.alpha + biases[i / 2 % 2];
      if (epilogue.activation.kind != ActivationKind::kNone) activate(values);
      if (epilogue.residual.present()) {
        if (!kLoadsAhead) load_residuals(rows_left);
        own_vector(0) = residuals[0];
        own_vector(1) = residuals[1];
        if (kLoadsAhead) load_residuals(rows_left - kChunkRows);
        add_residuals(values);
      }
      write_to_buffer(values);
#pragma unroll
      for (int half = 0; half < 2; ++half, out += half_step(params_.out)) {
        if (16 * half < rows_left) write_at(out, own_vector(half));
      }
      __syncwarp();
    }
  }

  // With a gate, the results are the values of h = 0.
  RL_DEVICE void activate(Values& values) const {
    const Activation& activation = params_.epilogue.activation;
    visit_activation<ptx::FastMath>(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kChunkRows / 4; ++i)
        values[i / 2 * 4 + i % 2] = function(values[i / 2 * 4 + i % 2]);
      if (strip_.gated) return;
#pragma unroll
      for (int i = 0; i < kChunkRows / 4; ++i)
        values[i / 2 * 4 + i % 2 + 2] = function(values[i / 2 * 4 + i % 2 + 2]);
    });
    if (!strip_.gated) return;
#pragma unroll
    for (int i = 0; i < kChunkRows / 4; ++i)
      values[i / 2 * 4 + i % 2] *= gate_factor<ptx::FastMath>(values[i / 2 * 4 + i % 2 + 2], activation);
  }

  template <class Visit>
  RL_DEVICE void visit_result_type(Visit&& visit) const {
    params_.out.dtype == Dtype::kFloat16 ? visit(DtypeConstant<Dtype::kFloat16>())
                                         : visit(DtypeConstant<Dtype::kBfloat16>());
  }

  RL_DEVICE void add_residuals(Values& values) const {
    const Epilogue& epilogue = params_.epilogue;
    uint32_t pairs[2][4];
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) ptx::load_matrices_transposed(matrix_row(half), pairs[half]);
    __syncwarp();
    visit_result_type([&](auto dtype) {
#pragma unroll
      for (int i = 0; i < kChunkRows / 2; ++i)
        values[i] += epilogue.residual_scale * upcast(pairs[i / 8][i / 2 % 4] >> i % 2 * 16, dtype.kValue);
    });
    if (!epilogue.relu_after_residual) return;
#pragma unroll
    for (float& value : values) value = ptx::FastMath::at_least(value, 0.0F);
  }

  RL_DEVICE void write_to_buffer(const Values& values) const {
    uint32_t pairs[2][4];
    visit_result_type([&](auto dtype) {
#pragma unroll
      for (int i = 0; i < kChunkRows / 4; ++i)
        pairs[i / 4][i % 4] = ptx::round_pair<decltype(dtype)::kValue>(values[2 * i], values[2 * i + 1]);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) ptx::store_matrices_transposed(matrix_row(half), pairs[half]);
    __syncwarp();
  }

  // For any dtype and strides. The loop stays rolled, so each iteration moves the next values to the front.
  RL_DEVICE void store_one_by_one(const WorkItem& work, int chunk,
                                  const typename Traits::Accumulators& acc) const {
    Values values;
    select(acc, chunk, values);
#pragma unroll 1
    for (int i = 0; i < kChunkRows / 2; ++i) {
      const int h = i / 2 % 2;
      const int row = chunk * kChunkRows + i / 4 * 8 + lane_ % 4 * 2 + i % 2;
      const int column = strip_.column(lane_ / 4, h);
      if (row < work.valid_rows && column < work.valid_columns && !strip_.is_up(h)) {
        const float result = params_.epilogue.template apply<ptx::FastMath>(
            work.batch(), work.row + row, work.column + column, values[0], values[2]);
        params_.out.store(work.batch(), work.row + row, work.column + column, result);
      }
#pragma unroll
      for (int j = 1; j < kChunkRows / 2; ++j) values[j - 1] = values[j];
    }
  }

  const MixedGemmParams& params_;
  const Strip<Traits> strip_;
  const int lane_;
  std::byte* buffer_;
  SplitKReduction<Traits> split_;
  uint32_t bias_bits_[2] = {};
};

}  // namespace ridgeline::gpu
