// The WebGPU back end: WGSL kernels on Metal, Vulkan or Direct3D, through an implementation of webgpu.h that
// is loaded at run time.
#pragma once

#include <string>

#include "backend/backend.h"

namespace ridgeline::webgpu {

const Backend& backend();

// An implementation of webgpu.h: a shared library, or else a `wgpuGetProcAddress` that is already loaded.
struct Provider {
  std::string path;
  void* get_proc_address = nullptr;
};

// Adds one to those that are tried, in order, when the device is first used. RIDGELINE_WEBGPU_LIBRARY
// overrides them all.
void offer(const Provider& provider);

// For tests: destroys the device, as a driver does after a fault.
void lose_device();

}  // namespace ridgeline::webgpu
