// The process's one WebGPU device, with all that belongs to it.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

#include "backend/webgpu/runtime/buffers.h"

namespace ridgeline::webgpu {

struct Gpu {
  explicit Gpu(const Provider& provider) : connection(provider) {}

  const Capabilities& capabilities() const { return connection.capabilities(); }

  Connection connection;
  Queue queue{connection};
  Buffers buffers{connection};
  std::unordered_map<std::string, Pipeline> pipelines;
  // For each matrix kernel that has been tried, whether it gave the plain kernel's result.
  std::unordered_map<std::string, bool> verdicts;
};

// The use of the device by one thread. It opens the device if that has not been done, and throws if it
// cannot.
class LockedGpu {
 public:
  explicit LockedGpu(int index = 0);

  Gpu& operator*() const { return *gpu_; }
  Gpu* operator->() const { return gpu_; }

 private:
  std::unique_lock<std::mutex> lock_;
  Gpu* gpu_;
};

}  // namespace ridgeline::webgpu
