// Which micro-kernels this CPU runs.
#pragma once

#include <span>

#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu {

// Fastest first. RIDGELINE_CPU_PATH names one to start from.
std::span<const Microkernel* const> microkernels();

}  // namespace ridgeline::cpu
