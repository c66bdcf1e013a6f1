#include "cuda/runtime/launch.h"

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_map>

#include "cuda/runtime/driver.h"

namespace ridgeline::gpu {

namespace {

// The driver's handle, which serves every context. Launching through it spares the runtime's look-ups.
CUfunction handle_of(const void* kernel) {
  thread_local std::unordered_map<const void*, cudaKernel_t> handles;
  cudaKernel_t& handle = handles[kernel];
  if (handle == nullptr) check(cudaGetKernel(&handle, kernel), "loading a kernel");
  return reinterpret_cast<CUfunction>(handle);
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
  check(driver().launch_kernel(&config, handle_of(kernel), &argument, nullptr), "launching a kernel");
}

void reserve_shared_memory(const void* kernel, int device, int bytes) {
  check(driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes,
                                      reinterpret_cast<CUkernel>(handle_of(kernel)), device),
        "reserving shared memory");
}

unsigned looping_grid(int64_t blocks, const Gpu& gpu, int sm_limit) {
  return static_cast<unsigned>(
      std::min<int64_t>(blocks, sm_limit < gpu.sm_count ? sm_limit : std::numeric_limits<int>::max()));
}

}  // namespace ridgeline::gpu
