// The portable GEMM's mainloop for operands that have scales. Each scale block along K is accumulated from
// zero, and then multiplied by its two scales and added to the total.
#pragma once

#include "backend/cuda/common/quantize/integer_pairs.cuh"
#include "backend/cuda/sm80/gemm/fragments.cuh"
#include "backend/cuda/sm80/gemm/loaders.cuh"
#include "backend/cuda/sm80/gemm/upcast.cuh"

namespace ridgeline::gpu::portable {

// A table in shared memory. For each of kTableBlocks scale blocks it holds the scale of each of the tile's
// rows, and then of each of its columns. Integer weights' zero points follow, as addends.
template <class Traits>
class ScaleTable {
 public:
  using Integers = IntegerPairs<Traits::kDtype, 8 / Traits::kValuesInByte>;

  RL_DEVICE static uint32_t& addend(int block, int column) {
    return reinterpret_cast<uint32_t*>(of_block(Traits::kTableBlocks))[block * Traits::kColumns + column];
  }

  // The whole block calls this.
  RL_DEVICE static void fill(const GemmParams& params, const WorkItem& work, int first_block) {
    constexpr int kAtOnce = 8;
    const GemmProblem& problem = params.problem;
    const int block_count = ((static_cast<int>(problem.k) - 1) >> params.block_shift) + 1 - first_block;
    const int wanted =
        min(Traits::kTableBlocks, (work.k_end * Traits::kStageK >> params.block_shift) - first_block);
#pragma unroll 1
    for (auto item = static_cast<int>(threadIdx.x); item / kEntries * kAtOnce < wanted;
         item += Traits::kThreads) {
      const int entry = item % kEntries;
      const int first = item / kEntries * kAtOnce;
      const bool of_b = entry >= Traits::kRows;
      const BColumn column(problem, work, entry - Traits::kRows);
      const Operand& operand = of_b ? column.operand : problem.a;
      const int row = of_b ? column.clamped(problem) : a_row_of(problem, work, entry);
      const ScaleBlocks& blocks = params.scale_blocks[of_b ? 1 : 0];
      const int block_row =
          blocks.rows
              .divide(static_cast<int>(operand.first_row +
                                       (row + (of_b ? 0 : work.scale_shift)) * operand.row_step))
              .quotient;
      const float global = operand.global(work.batch(), row);
      const auto block_column = [&](int i) {
        return blocks.along_k.divide(first_block + min(first + i, block_count - 1)).quotient;
      };
      uint32_t bits[kAtOnce] = {};
      if (operand.quantized()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          bits[i] = operand.scale_bits(work.batch(), block_row, block_column(i));
      }
      if (Traits::kIntegers && of_b) {
        uint32_t zeros[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          zeros[i] = operand.zeros.present()
                         ? read_at<uint8_t>(operand.zeros.address(work.batch(), block_row, block_column(i)))
                         : Integers::kUsualZero;
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          addend(first + i, entry - Traits::kRows) = Integers::addend_for(zeros[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float scale = operand.quantized() ? operand.upcast_scale(bits[i]) : 1.0F;
        of_block(first + i)[entry] = first + i < block_count ? scale * global : 0.0F;
      }
    }
  }

  // Adds `unscaled` times the block's scales to `acc`, and clears it.
  RL_DEVICE static void add_block(int block, typename Traits::Accumulators& unscaled,
                                  typename Traits::Accumulators& acc) {
    const int lane = ptx::lane_index();
    const float* rows = of_block(block) + Traits::warp_row() + lane / 4;
    const float* columns = of_block(block) + Traits::kRows + Traits::warp_column() + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < Traits::kMmasN; ++j) {
      const float2 pair = *reinterpret_cast<const float2*>(columns + 8 * j);
#pragma unroll
      for (int i = 0; i < 4 * Traits::kMmasM; ++i) {
        float& sum = acc[i / 4][j][i % 4];
        sum = fmaf(unscaled[i / 4][j][i % 4], rows[i / 2 * 8] * (i % 2 == 0 ? pair.x : pair.y), sum);
        unscaled[i / 4][j][i % 4] = 0;
      }
    }
  }

 private:
  static constexpr int kEntries = Traits::kRows + Traits::kColumns;

  RL_DEVICE static float* of_block(int block) {
    return reinterpret_cast<float*>(ptx::dynamic_shared_memory() + Traits::kStages * Traits::kStageBytes) +
           block * kEntries;
  }
};

template <class Traits>
RL_DEVICE void upcast_b(uint32_t stage, int step, int block, Fragments<Traits>& fragments) {
  constexpr int kBytes = 16 / Traits::kValuesInByte;  // The bytes of a row in one step.
  const int lane = ptx::lane_index();
  const uint32_t own = swizzled<Traits::kBStageKBytes>(Traits::warp_column() + lane / 4, 0);
#pragma unroll
  for (int i = 0; i < 2 * Traits::kMmasN; ++i) {
    const uint32_t half = stage + Traits::kBOffset + (own ^ step * kBytes) +
                          i / 2 * 8 * Traits::kBStageKBytes + i % 2 * kBytes / 2;
    if constexpr (Traits::kIntegers) {
      using Integers = typename ScaleTable<Traits>::Integers;
      const uint32_t codes = Traits::kValuesInByte == 2
                                 ? ptx::load_byte(half + lane % 4) * Integers::kNibbleSpread
                                 : ptx::load_16_bits(half + lane % 4 * 2);
      fragments.b[i / 4][i % 4] = Integers::upcast(
          codes, ScaleTable<Traits>::addend(block, Traits::warp_column() + i / 2 * 8 + lane / 4));
    } else if constexpr (Traits::kLoadKind == LoadKind::kFp8B) {
      fragments.b[i / 4][i % 4] = upcast_e4m3_pair<Traits::kDtype>(ptx::load_16_bits(half + lane % 4 * 2));
    } else {
      fragments.b[i / 4][i % 4] =
          upcast_e2m1_pair<Traits::kDtype>(ptx::permute(ptx::load_word(half), 0, 0x4440 + lane % 4));
    }
  }
}

template <class Traits>
RL_DEVICE void scaled_mainloop(const GemmParams& params, const WorkItem& work,
                               typename Traits::Accumulators& acc) {
  StageLoader<Traits> loader(params, work);
  loader.load_first(Traits::kStages - 1);
  uint32_t stage = Traits::first_stage();
  uint32_t released = stage + (Traits::kStages - 1) * Traits::kStageBytes;
  typename Traits::Accumulators unscaled = {};
  const int within_block = (1 << params.block_shift) - 1;
  int block = Traits::kTableBlocks;
#pragma unroll 1
  for (int k = work.k_begin; k < work.k_end; ++k) {
    if (block == Traits::kTableBlocks) {
      __syncthreads();
      ScaleTable<Traits>::fill(params, work, k * Traits::kStageK >> params.block_shift);
      block = 0;
    }
    ptx::wait_for_copied_words<Traits::kStages - 2>();
    __syncthreads();
    loader.load_next(released);
    Fragments<Traits> fragments[2];
    const int first_block = block;
    const auto read = [&](int step) {
      fragments[step % 2].load_a(stage, step);
      if constexpr (Traits::kLoadKind == LoadKind::kRows) {
        fragments[step % 2].load_b(stage, step);
      } else {
        upcast_b(stage, step, first_block + (16 * step >> params.block_shift), fragments[step % 2]);
      }
    };
    read(0);
#pragma unroll
    for (int step = 1; step <= Traits::kSteps; ++step) {
      if (step < Traits::kSteps) read(step);
      fragments[(step - 1) % 2].multiply(unscaled);
      if (const int k_done = 16 * step; k_done % kMaxScaleBlockK == 0 || (k_done & within_block) == 0)
        ScaleTable<Traits>::add_block(block++, unscaled, acc);
    }
    released = stage;
    stage = loader.after(stage);
  }
}

}  // namespace ridgeline::gpu::portable
