// How a CPU kernel tells the back end which kind of problem it runs.
#pragma once

#include <cstddef>

#include "backend/cpu/microkernel.h"
#include "backend/options.h"

namespace ridgeline::cpu {

struct Context {
  const Microkernel& kernel;  // The inner loops, in the instruction set that was chosen.
  int threads;
  bool batch_invariant;
  std::byte* workspace;
};

template <class Kind>
struct Implementation {
  void (*run)(const Kind& problem, const Context& context) = nullptr;
  // Null if the kernel needs no workspace.
  size_t (*workspace_bytes)(const Kind& problem, const Options& options) = nullptr;
};

// Empty for a kind of problem that the back end does not support.
template <class Kind>
inline constinit Implementation<Kind> implementation_of;

// A kernel's file registers its entry function by defining one of these as a constant at namespace scope.
template <class Kind>
struct Registration {
  explicit Registration(const Implementation<Kind>& implementation) noexcept {
    implementation_of<Kind> = implementation;
  }
};

}  // namespace ridgeline::cpu
