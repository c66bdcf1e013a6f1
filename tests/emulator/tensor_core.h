// An emulated wgmma. Shared memory is read, and the accumulators are written, only when a warp waits for
// them. Accumulation is fp32 throughout, so FP8 is more exact here than on the card.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ridgeline::emulator {

struct MmaOperand {
  uint64_t descriptor = 0;  // The descriptor is 0 if the operand is in registers.
  bool transposed = false;
  std::array<uint32_t, 4> registers{};
};

struct Mma {
  Dtype dtype;
  int width;
  float* acc;
  MmaOperand a;
  MmaOperand b;
  bool accumulates;
};

void issue_mma(const Mma& mma);
void commit_mmas();
void wait_for_mmas(size_t groups_still_pending);

}  // namespace ridgeline::emulator
