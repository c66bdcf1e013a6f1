// The context switch and the stacks of the emulator's fibers.
#include "emulator/fiber.h"

#include <memory>
#include <vector>

asm(R"(
.text
.globl ridgeline_switch_stack
.hidden ridgeline_switch_stack
ridgeline_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace ridgeline::emulator {

void* fresh_stack(size_t index, void (*entry)()) {
  // The size is not a power of two, so that the stacks' tops do not compete for the same sets of the cache.
  constexpr size_t kWords = (1 << 14) + 40;
  constexpr int kSavedRegisters = 6;
  static std::vector<std::unique_ptr<void*[]>> stacks;
  while (stacks.size() <= index) stacks.push_back(std::make_unique_for_overwrite<void*[]>(kWords));
  // The entry address lies below the slot where `entry` expects its return address.
  void** top = &stacks[index][kWords - 2];
  top[1] = nullptr;
  top[0] = reinterpret_cast<void*>(entry);
  return static_cast<void*>(top - kSavedRegisters);
}

}  // namespace ridgeline::emulator
