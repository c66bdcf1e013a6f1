// Launches a kernel whose only argument is a parameter struct.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/cuda/plan/gpu.h"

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

// On Hopper the launch uses programmatic dependent launch (PDL), so every kernel must call
// ptx::wait_for_previous_kernel. A thread's first launch of a kernel on a device loads it, and opts it in to
// more than 48 KB of shared memory if it asks for that.
void launch(const Queue& queue, const void* kernel, const LaunchShape& shape, const void* params);

// Returns the grid size of a kernel that loops over `blocks` blocks' worth of work. Under an SM limit it has
// one block for each SM, which is the only way to keep it off the others.
unsigned looping_grid(int64_t blocks, const Gpu& gpu, int sm_limit);

}  // namespace ridgeline::gpu
