// Finds GPUs, and makes one of them current.
#pragma once

#include <cuda.h>

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/plan/gpu.h"

namespace ridgeline::gpu {

inline constexpr int kMaxDevices = 64;

// Returns an empty list where there is no driver. It creates no context.
std::vector<DeviceDescription> describe_devices();

// Returns a device's properties, which are queried only once. Throws if it does not exist or is too old.
const Gpu& properties(int device);

// Makes a device current, and restores exactly what the thread had, which may be no context at all.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace ridgeline::gpu
