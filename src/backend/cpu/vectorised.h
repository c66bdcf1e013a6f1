// Compiles plain loops once for each instruction set. Everything that `work` calls is inlined into one
// function, so the linker cannot substitute code that was compiled for another set.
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

// Runs `work` with the instruction set of that micro-kernel.
template <class Work>
void vectorised([[maybe_unused]] const Microkernel& kernel, const Work& work) {
#ifdef __x86_64__
  if (&kernel == &avx512::kMicrokernel) return with_avx512(work);
  if (&kernel == &avx2::kMicrokernel) return with_avx2(work);
#endif
  work();
}

// Runs `work` with the fastest instruction set. No multiply-add is fused, so every set gives the same bits.
template <class Work>
void vectorised(const Work& work) {
  vectorised(*microkernels().front(), work);
}

}  // namespace ridgeline::cpu
