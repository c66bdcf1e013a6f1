// wgmma. Shared memory is read, and the sums are written, only when a warp waits for them. The sums are fp32
// throughout, so FP8 is more exact here than on the card.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::emulator {

struct MmaOperand {
  uint64_t descriptor = 0;  // 0 if it is in registers.
  bool transposed = false;
  std::array<uint32_t, 4> registers{};
};

struct Mma {
  Dtype dtype;
  int width;
  float* sums;
  MmaOperand a;
  MmaOperand b;
  bool accumulates;
};

void issue_mma(const Mma& mma);
void commit_mmas();
void wait_for_mmas(size_t groups_still_pending);

}  // namespace ridgeline::emulator
