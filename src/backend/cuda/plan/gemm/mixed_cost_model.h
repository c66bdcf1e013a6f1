// Predicts how long a configuration of a mixed tile takes, with its operands cold in device memory.
#pragma once

#include "backend/cuda/plan/gemm/hopper_config.h"

namespace ridgeline {

double estimate_mixed_microseconds(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu);

}  // namespace ridgeline
