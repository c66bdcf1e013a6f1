// Reads FP4 and FP8 weights from a stage, as checkpoints lay them out, and upcasts them to wgmma's register
// operand in A's type. Every value is exact, and no scale is applied.
#pragma once

#include "backend/cuda/common/ptx/fp8.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/sm90/gemm/nibble_table.cuh"
#include "backend/cuda/sm90/gemm/pair_table.cuh"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"

namespace ridgeline::gpu {

template <class Traits>
class WeightReader {
 public:
  // One block is one wgmma in FP8, and two in 16 bits. In each, registers h and 2 + h are the thread's row h.
  static constexpr int kSteps = size_of(Traits::kDtype);
  using Block = uint32_t[kSteps][4];

  RL_DEVICE WeightReader(const Strip<Traits>& strip, unsigned lane, PairTable<Traits> pairs)
      : pairs_(pairs), place_(lane % 4) {
    if constexpr (Traits::kForm == WeightForm::kFp8Transposed) {
      // Matrices 0 and 1 bring a thread the first and last two of its four values. Half of the threads take
      // them the other way round, which keeps a matrix's rows off one another's banks.
      const int thread = lane % 8 / 2;
      const int k = lane / 16 * 16 + 4 * thread + 2 * ((lane / 8 % 2) ^ (thread / 2)) + lane % 2;
      offset_ = strip.index / 8 * kAtomBytes + swizzled(k, strip.index % 8);
    } else {
      offset_ = swizzled(strip.stage_row(lane / 4, 0), 0) + (kReadsWholeUnits ? 0 : 2 * place_);
      offset_ = ptx::keep(offset_);
      half_step_ = (strip.stage_row(0, 1) - strip.stage_row(0, 0)) * kStageKBytes;
    }
  }

  // The addresses that rows h = 0 and 1 are counted from. They are uniform across the warp, so a load adds
  // them for free.
  struct Origins {
    uint32_t of_row[2];
  };

  RL_DEVICE Origins origins(uint32_t address) const {
    return {{ptx::keep_uniform(address), ptx::keep_uniform(address + half_step_)}};
  }

  RL_DEVICE void read(const Origins& origins, int block, Block& fragments) const {
    if constexpr (Traits::kForm == WeightForm::kFp8Transposed) {
      read_transposed(origins.of_row[0] + offset_ + block * kUpcastK * kStageKBytes, fragments[0]);
    } else {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto unit = [&](int index) { return origins.of_row[h] + (offset_ ^ (index * kUnitBytes)); };
        if constexpr (kReadsWholeUnits) {
          const uint4 codes = ptx::load_16_bytes(unit(block));
          if constexpr (Traits::kHasPairTable) {
            look_up(codes, h, fragments);
          } else {
            upcast_fp4<Traits::kDtype>(table_, codes, own_bytes_selector(place_), h, fragments);
          }
        } else {
#pragma unroll
          for (int i = 0; i < 2 * kSteps; ++i) {
            const uint32_t bits = ptx::load_16_bits(unit(kSteps * block + i / 2) + i % 2 * kUnitBytes / 2);
            fragments[i / 2][i % 2 * 2 + h] = Traits::kFp4 ? table_(bits) : upcast_fp8(bits);
          }
        }
      }
    }
  }

 private:
  static constexpr int kUnitBytes = 16;  // The unit that the swizzle moves.
  static constexpr int kAtomBytes = kStageKBytes * kStageKBytes;
  // A register's two FP4 values are a single byte, too little for a load of its own.
  static constexpr bool kReadsWholeUnits = Traits::kFp4 && kSteps == 2;

  RL_DEVICE static int swizzled(unsigned row, int unit) {
    return row * kStageKBytes + (unit ^ (row % 8)) * kUnitBytes;
  }

  RL_DEVICE void look_up(uint4 codes, int h, Block& fragments) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[i / 2][i % 2 * 2 + h] = pairs_(words[i]);
  }

  RL_DEVICE static uint32_t upcast_fp8(uint16_t pair) {
    const uint32_t halves = ptx::upcast_e4m3_pair_to_float16(pair);
    if constexpr (Traits::kDtype == Dtype::kFloat16) return halves;
    return ptx::round_pair<Dtype::kBfloat16>(upcast_float16(halves), upcast_float16(halves >> 16));
  }

  RL_DEVICE void read_transposed(uint32_t row, uint32_t (&fragment)[4]) const {
    uint32_t squares[4];
    ptx::load_matrices_transposed(row, squares);
    const uint32_t even_bytes = place_ < 2 ? 0x6420 : 0x2064;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = ptx::permute(squares[i / 2 * 2], squares[i / 2 * 2 + 1], even_bytes + i % 2 * 0x1111);
  }

  const NibbleTable table_ = NibbleTable::of_fp4<Traits::kDtype>();
  const PairTable<Traits> pairs_;
  int place_;  // This thread's index among the four threads of a row.
  uint32_t offset_;
  int half_step_ = 0;
};

}  // namespace ridgeline::gpu
