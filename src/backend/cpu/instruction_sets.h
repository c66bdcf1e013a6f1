// Lists the micro-kernels that this CPU can run.
#pragma once

#include <span>

#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu {

// The fastest comes first. If RIDGELINE_CPU_PATH names one, the list starts from that.
std::span<const Microkernel* const> microkernels();

}  // namespace ridgeline::cpu
