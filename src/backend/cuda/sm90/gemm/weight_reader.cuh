// Reads FP4 and FP8 weights from a stage, as checkpoints lay them out, and upcasts them to wgmma's register
// operand in A's type. Every value is exact, and no scale is applied.
#pragma once

#include "backend/cuda/common/ptx/fp8.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/ptx/shared_memory.cuh"
#include "backend/cuda/sm90/gemm/pair_table.cuh"
#include "backend/cuda/sm90/gemm/swapped_traits.cuh"

namespace ridgeline::gpu {

// Looks up four FP4 codes at once in a table of 16 bytes. prmt has room for 8, and for a code with its top
// bit set gives the entry's top bit in every place. So one lookup serves the positive codes and one the
// negative, and a constant takes away what each gave for the other's.
class Fp4Table {
 public:
  // An entry is the value as E4M3, the high byte of the value as fp16, or the low byte of the value plus 38
  // as bf16.
  template <Dtype kDtype>
  RL_DEVICE static Fp4Table of() {
    if constexpr (kDtype == Dtype::kBfloat16) return {0x302824201e1c1a18, 0x00080c1012141618, 0};
    constexpr uint64_t kOnes = 0x0101010101010101;
    constexpr uint64_t kMagnitudes = kDtype == Dtype::kFloat16 ? 0x464442403e3c3800 : 0x4c4844403c383000;
    return {kMagnitudes + 0x80 * kOnes, kMagnitudes + kOnes, 0x80808080};
  }

  // The codes are the low 16 bits.
  RL_DEVICE uint32_t operator()(uint32_t codes) const {
    return ptx::permute(positive_[0], positive_[1], codes) +
           ptx::permute(negative_[0], negative_[1], codes ^ 0x8888U) - excess_;
  }

 private:
  // Only one half of a table can be an immediate, and ptxas would load the other anew for every lookup.
  RL_DEVICE Fp4Table(uint64_t positive, uint64_t negative, uint32_t excess)
      : positive_{ptx::keep_constant(positive), static_cast<uint32_t>(positive >> 32)},
        negative_{ptx::keep_constant(negative), static_cast<uint32_t>(negative >> 32)},
        excess_(excess) {}

  uint32_t positive_[2];
  uint32_t negative_[2];
  uint32_t excess_;
};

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
            upcast_fp4(codes, h, fragments);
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

  // The four threads of a row all read its 32 codes, and each picks its own.
  RL_DEVICE void upcast_fp4(uint4 codes, int h, Block& fragments) const {
    const uint32_t picks = 0x40 + 0x11 * place_;
    const uint32_t own[] = {ptx::permute(codes.x, codes.y, picks), ptx::permute(codes.z, codes.w, picks)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Traits::kDtype == Dtype::kFloat16) {
        // The low bytes are zero.
        const uint32_t high_bytes = table_(own[half]);
        fragments[half][h] = ptx::permute(high_bytes, 0, 0x1404);
        fragments[half][2 + h] = ptx::permute(high_bytes, 0, 0x3424);
      } else {
        // Each value plus 38 is a bf16 between 32 and 64, and such numbers differ only in their low bytes.
        constexpr uint32_t kHighByte = 0x42;
        constexpr uint32_t kMinus38 = 0xc218c218;
        const uint32_t low_bytes = table_(own[half]);
        fragments[half][h] = ptx::add_bfloat16_pairs(ptx::permute(low_bytes, kHighByte, 0x4140), kMinus38);
        fragments[half][2 + h] =
            ptx::add_bfloat16_pairs(ptx::permute(low_bytes, kHighByte, 0x4342), kMinus38);
      }
    }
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

  const Fp4Table table_ = Fp4Table::of<Traits::kDtype>();
  const PairTable<Traits> pairs_;
  int place_;  // This thread's index among the four threads of a row.
  uint32_t offset_;
  int half_step_ = 0;
};

}  // namespace ridgeline::gpu
