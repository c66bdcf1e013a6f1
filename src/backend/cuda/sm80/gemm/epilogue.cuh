// The portable GEMM's epilogue. A warp passes its accumulators through shared memory, sixteen rows at a time,
// so that each thread gets whole vectors and the activations' code is compiled only once.
#pragma once

#include "backend/cuda/sm80/gemm/traits.cuh"
#include "backend/cuda/sm80/gemm/vector_writer.cuh"

namespace ridgeline::gpu::portable {

// It reuses the pipeline's shared memory, so every warp must have finished its mainloop.
template <class Traits>
RL_DEVICE void write_tile(const GemmParams& params, const WorkItem& work, int split,
                          const typename Traits::Accumulators& acc) {
  constexpr int kPitch = Traits::kWarpColumns + 8;
  static_assert(Traits::kThreads / 32 * 16 * kPitch * sizeof(float) <= Traits::kStages * Traits::kStageBytes);
  const GemmProblem& problem = params.problem;
  float* subtile = reinterpret_cast<float*>(ptx::dynamic_shared_memory()) + threadIdx.x / 32 * 16 * kPitch;
  const int lane = ptx::lane_index();
  const bool gated = problem.gated();
  const int own_column = gated ? lane % (Traits::kMmasN / 2) * 16 : lane % Traits::kMmasN * 8;
  const int own_row = gated ? lane / (Traits::kMmasN / 2) : lane / Traits::kMmasN;
  const int row_step = (gated ? 64 : 32) / Traits::kMmasN;
  const BColumn column(problem, work, Traits::warp_column() + own_column);
  const int length = min(static_cast<int>(problem.n) - column.index, kVectorValues);
  const int rows = length > 0 ? work.valid_rows - Traits::warp_row() : 0;
  VectorWriter writer(problem, {work.batch(), work.row, column.clamped(problem), max(length, 1)});
  const bool plain = !params.partial_sums.present() && writer.is_plain<Traits::kDtype>();
  std::byte* next = writer.address_of(work.row + Traits::warp_row() + own_row);
  const int64_t step = row_step * problem.out.row_stride * size_of(Traits::kDtype);
  const auto read = [&](int row, int offset, VectorValues& values) {
    const auto vector = PackedVector<Dtype::kFloat32>::at(
        reinterpret_cast<std::byte*>(subtile + row * kPitch + own_column + offset));
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = vector[i];
  };

#pragma unroll 1
  for (int band = 0; band < Traits::kMmasM; ++band) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Traits::kMmasM; ++i) {
      if (i != band) continue;
#pragma unroll
      for (int j = 0; j < 2 * Traits::kMmasN; ++j) {
        const float* pair = &acc[i][j / 2][j % 2 * 2];
        *reinterpret_cast<float2*>(subtile + (lane / 4 + j % 2 * 8) * kPitch + j / 2 * 8 + lane % 4 * 2) = {
            ptx::opaque_copy(pair[0]), ptx::opaque_copy(pair[1])};
      }
    }
    __syncwarp();
    if (plain) {
      // Unrolled, so that a warp's reads and stores overlap.
#pragma unroll
      for (int first = 0; first < 16; first += 32 / Traits::kMmasN, next += step) {
        VectorValues values;
        read(own_row + first, 0, values);
        if (16 * band + own_row + first < rows) writer.write_plain<Traits::kDtype>(next, values);
      }
      continue;
    }
#pragma unroll 1
    for (int in_band = own_row; in_band < min(16, rows - 16 * band); in_band += row_step) {
      VectorValues values;
      VectorValues up = {};
      read(in_band, 0, values);
      if (gated) read(in_band, kVectorValues, up);
      const int row = work.row + Traits::warp_row() + 16 * band + in_band;
      if (const Matrix& partial = params.partial_sums; partial.present()) {
        PackedVector<Dtype::kFloat32>::rounded(values).store(partial.address({split, 0}, row, column.index));
        if (gated)
          PackedVector<Dtype::kFloat32>::rounded(up).store(partial.address({split, 1}, row, column.index));
      } else {
        writer.write(row, values, up);
      }
    }
  }
}

}  // namespace ridgeline::gpu::portable
