// Loads kernels, opts them in to large shared memory, and launches them through the driver.
#include "backend/cuda/common/runtime/launch.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <limits>
#include <unordered_map>

#include "backend/cuda/common/runtime/device.h"
#include "backend/cuda/common/runtime/driver.h"

namespace ridgeline::gpu {

namespace {

constexpr int kSharedBytesWithoutOptIn = 48 << 10;

struct LoadedKernel {
  // This handle serves every context, and spares a launch the runtime's look-ups.
  cudaKernel_t handle = nullptr;
  std::bitset<kMaxDevices> opted_in;
};

CUfunction ready_kernel(const Queue& queue, const void* kernel, int shared_bytes) {
  thread_local std::unordered_map<const void*, LoadedKernel> kernels;
  LoadedKernel& loaded = kernels[kernel];
  if (loaded.handle == nullptr) check(cudaGetKernel(&loaded.handle, kernel), "loading a kernel");
  if (shared_bytes > kSharedBytesWithoutOptIn && !loaded.opted_in[queue.device]) {
    // Always ask for the most that a block can have, so that no thread lowers the limit under another's
    // launch. That limit includes static shared memory, so a kernel that comes here must have none.
    const int most = queue.gpu.hopper ? kHopperSharedBytes : kPortableSharedBytes;
    check(driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most,
                                        reinterpret_cast<CUkernel>(loaded.handle), queue.device),
          "reserving shared memory");
    loaded.opted_in[queue.device] = true;
  }
  return reinterpret_cast<CUfunction>(loaded.handle);
}

}  // namespace

void launch(const Queue& queue, const void* kernel, const LaunchShape& shape, const void* params) {
  std::array<CUlaunchAttribute, 2> attributes{};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attributes[0].value.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attributes[1].value.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};

  CUlaunchConfig config{.gridDimX = shape.grid.x,
                        .gridDimY = shape.grid.y,
                        .gridDimZ = shape.grid.z,
                        .blockDimX = static_cast<unsigned>(shape.threads),
                        .blockDimY = 1,
                        .blockDimZ = 1,
                        .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                        .hStream = queue.stream,
                        .attrs = attributes.data()};
  if (queue.gpu.hopper) config.numAttrs = shape.cluster_size > 1 ? 2 : 1;
  void* argument = const_cast<void*>(params);
  check(driver().launch_kernel(&config, ready_kernel(queue, kernel, shape.shared_bytes), &argument, nullptr),
        "launching a kernel");
}

unsigned looping_grid(int64_t blocks, const Gpu& gpu, int sm_limit) {
  return static_cast<unsigned>(
      std::min<int64_t>(blocks, sm_limit < gpu.sm_count ? sm_limit : std::numeric_limits<int>::max()));
}

}  // namespace ridgeline::gpu
