// Upcasts 4-bit codes through tables in registers.
#pragma once

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"

namespace ridgeline::gpu {

// Looks up four codes at once in a table of 16 bytes. prmt has room for 8, and for a code with its top bit
// set gives the entry's top bit in every place. So one lookup serves the positive codes and one the negative,
// and a constant takes away what each gave for the other's.
class NibbleTable {
 public:
  // An entry is the value as E4M3, the high byte of the value as fp16, or the low byte of the value plus 38
  // as bf16.
  template <Dtype kDtype>
  RL_DEVICE static NibbleTable of_fp4() {
    if constexpr (kDtype == Dtype::kBfloat16) return kept(0x302824201e1c1a18, 0x00080c1012141618, 0);
    constexpr uint64_t kMagnitudes = kDtype == Dtype::kFloat16 ? 0x464442403e3c3800 : 0x4c4844403c383000;
    return kept(kMagnitudes + 0x80 * kOnes, kMagnitudes + kOnes, kSigns);
  }

  // An entry is 8 less the code, as E4M3, and so the negative of the code's value.
  RL_DEVICE static NibbleTable of_negated_int4() {
    return kept(0x384044484a4c4e50 + 0x80 * kOnes, 0x4e4c4a4844403800 + kOnes, kSigns);
  }

  // An entry is the FP4 value times 2^(kShiftedExponent - shift), as E4M3. Up to kMostShift that is normal.
  static constexpr int kShiftedExponent = 6;
  static constexpr uint32_t kMostShift = 11;
  RL_DEVICE static NibbleTable of_shifted_fp4(uint32_t shift) {
    const auto half = [&](uint32_t unshifted, uint32_t step) { return unshifted - shift * step; };
    return {{half(0x6c686000 + kSigns, 0x08080800), half(0x7c787470 + kSigns, 0x08080808)},
            {half(0x6c686000 + 0x01010101, 0x08080800), half(0x7c787470 + 0x01010101, 0x08080808)},
            kSigns};
  }

  // The codes are the low 16 bits.
  RL_DEVICE uint32_t operator()(uint32_t codes) const {
    return ptx::permute(positive_.x, positive_.y, codes) +
           ptx::permute(negative_.x, negative_.y, codes ^ 0x8888U) - excess_;
  }

 private:
  static constexpr uint64_t kOnes = 0x0101010101010101;
  static constexpr uint32_t kSigns = 0x80808080;

  RL_DEVICE NibbleTable(uint2 positive, uint2 negative, uint32_t excess)
      : positive_(positive), negative_(negative), excess_(excess) {}

  // Only one half of a table can be an immediate, and ptxas would load the other anew for every lookup.
  RL_DEVICE static NibbleTable kept(uint64_t positive, uint64_t negative, uint32_t excess) {
    return {{ptx::keep_constant(positive), static_cast<uint32_t>(positive >> 32)},
            {ptx::keep_constant(negative), static_cast<uint32_t>(negative >> 32)},
            excess};
  }

  uint2 positive_;
  uint2 negative_;
  uint32_t excess_;
};

// The prmt selector with which the thread at this place in its row takes its own byte of each of two words.
RL_DEVICE uint32_t own_bytes_selector(int place) { return 0x40 + 0x11 * place; }

// Fills row h of two 16-bit fragments. The four threads of a row all have its 32 codes, and each picks its
// own.
template <Dtype kDtype>
RL_DEVICE void upcast_fp4(const NibbleTable& table, uint4 codes, uint32_t picks, int h,
                          uint32_t (&fragments)[2][4]) {
  const uint32_t own[] = {ptx::permute(codes.x, codes.y, picks), ptx::permute(codes.z, codes.w, picks)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t bytes = table(own[half]);
    if constexpr (kDtype == Dtype::kFloat16) {
      // The low bytes are zero.
      fragments[half][h] = ptx::permute(bytes, 0, 0x1404);
      fragments[half][2 + h] = ptx::permute(bytes, 0, 0x3424);
    } else {
      // Each value plus 38 is a bf16 between 32 and 64, and such numbers differ only in their low bytes.
      constexpr uint32_t kHighByte = 0x42;
      constexpr uint32_t kMinus38 = 0xc218c218;
      fragments[half][h] = ptx::add_bfloat16_pairs(ptx::permute(bytes, kHighByte, 0x4140), kMinus38);
      fragments[half][2 + h] = ptx::add_bfloat16_pairs(ptx::permute(bytes, kHighByte, 0x4342), kMinus38);
    }
  }
}

}  // namespace ridgeline::gpu
