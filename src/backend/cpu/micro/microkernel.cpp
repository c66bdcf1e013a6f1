// The micro-kernel, built once for each instruction set, with RIDGELINE_ISA naming it. This folder calls no
// inline function from outside it: the linker might keep this file's copy of one for a CPU that cannot run
// it.
#include "backend/cpu/microkernel.h"

#include "backend/cpu/micro/dot.h"
#include "backend/cpu/micro/multiply.h"
#include "backend/cpu/micro/softmax.h"

#define RIDGELINE_QUOTE(text) #text
#define RIDGELINE_NAME(isa) RIDGELINE_QUOTE(isa)

namespace ridgeline::cpu::RIDGELINE_ISA {

#ifdef __aarch64__
constexpr char kName[] = "neon";
#else
constexpr char kName[] = RIDGELINE_NAME(RIDGELINE_ISA);
#endif

constinit const Microkernel kMicrokernel{kName,     kLanes,       kMaxRows,     kColumns,
                                         multiply,  transpose,    dot,          reorder_input,
                                         max_score, exponentiate, depthwise_row};

}  // namespace ridgeline::cpu::RIDGELINE_ISA
