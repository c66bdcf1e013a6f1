// How a WebGPU kernel tells the back end which kind of problem it runs.
#pragma once

#include <vector>

#include "backend/webgpu/launch/recorder.h"

namespace ridgeline::webgpu {

template <class Kind>
struct Implementation {
  void (*run)(Recorder& recorder, const Kind& problem) = nullptr;
  // Lists the candidates, the planned one first. Null if there is only one kernel.
  std::vector<KernelEstimate> (*kernels)(Recorder& recorder, const Kind& problem) = nullptr;
  // Null if it supports every problem of its kind.
  bool (*supports)(const Kind& problem) = nullptr;
};

// Empty for a kind of problem that the back end does not support.
template <class Kind>
inline constinit Implementation<Kind> implementation_of;

// A kernel's file defines one of these as a global constant.
template <class Kind>
struct Registration {
  explicit Registration(const Implementation<Kind>& implementation) noexcept {
    implementation_of<Kind> = implementation;
  }
};

}  // namespace ridgeline::webgpu
