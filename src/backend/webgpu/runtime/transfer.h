// Copies between the host and the device.
#pragma once

#include "backend/webgpu/runtime/gpu.h"

namespace ridgeline::webgpu {

// These have the meanings of DeviceMemory's.
void upload(Gpu& gpu, std::byte* to, const std::byte* from, size_t bytes);
void download(Gpu& gpu, std::byte* to, const std::byte* from, size_t bytes);

}  // namespace ridgeline::webgpu
