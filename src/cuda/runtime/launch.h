// Launching a kernel whose only argument is a parameter struct.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

#include "plan/gpu.h"

namespace ridgeline::gpu {

struct Queue {
  int device;
  const Gpu& gpu;
  cudaStream_t stream;
};

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// On Hopper the launch is programmatically dependent, so every kernel must call
// ptx::wait_for_previous_kernel.
void launch(const Queue& queue, const void* kernel, const LaunchShape& shape, const void* params);

// Needed once for each device before a launch with more than 48 KB.
void reserve_shared_memory(const void* kernel, int device, int bytes);

// Remembers on which devices one kernel may already have all the shared memory that a block can.
class SharedMemoryGrant {
 public:
  void ensure(const void* kernel, int device, int bytes = kHopperSharedBytes) {
    if (const uint64_t bit = uint64_t{1} << device; (devices_.load(std::memory_order_acquire) & bit) == 0) {
      reserve_shared_memory(kernel, device, bytes);
      devices_.fetch_or(bit, std::memory_order_release);
    }
  }

 private:
  std::atomic<uint64_t> devices_ = 0;
};

// The grid of a kernel that loops over `blocks` blocks' worth of work. Under an SM limit it has one block for
// each SM, which is the only way to keep it off the others.
unsigned looping_grid(int64_t blocks, const Gpu& gpu, int sm_limit);

}  // namespace ridgeline::gpu
