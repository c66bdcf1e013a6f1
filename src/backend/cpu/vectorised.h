// Compiles plain loops once for each instruction set. All that the work calls is inlined into one function,
// so the linker has no code of one set to give to another.
#pragma once

#include "backend/cpu/instruction_sets.h"

namespace ridgeline::cpu {

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx512f,avx512bw,fma"), gnu::flatten]] void with_avx512(const Work& work) {
  work();
}

template <class Work>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const Work& work) {
  work();
}
#endif

// With the instruction set of that micro-kernel.
template <class Work>
void vectorised([[maybe_unused]] const Microkernel& kernel, const Work& work) {
#ifdef __x86_64__
  if (&kernel == &avx512::kMicrokernel) return with_avx512(work);
  if (&kernel == &avx2::kMicrokernel) return with_avx2(work);
#endif
  work();
}

// With the fastest. Nothing here fuses a multiply-add, so every set gives the same bits.
template <class Work>
void vectorised(const Work& work) {
  vectorised(*microkernels().front(), work);
}

}  // namespace ridgeline::cpu
