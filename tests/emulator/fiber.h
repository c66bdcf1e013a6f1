// Switches between the stacks of fibers, on x86-64. swapcontext would make a system call each time.
#pragma once

#include <cstddef>

extern "C" void ridgeline_switch_stack(void** from, void* to);

namespace ridgeline::emulator {

// Returns a stack on which switching starts `entry`, which must not return. The same index gives the same
// memory.
void* fresh_stack(size_t index, void (*entry)());

}  // namespace ridgeline::emulator
