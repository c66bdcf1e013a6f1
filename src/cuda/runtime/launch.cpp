#include "cuda/runtime/launch.h"

#include <algorithm>
#include <array>
#include <limits>

#include "cuda/runtime/driver.h"

namespace ridgeline::gpu {

void launch(const Queue& queue, const void* kernel, const LaunchShape& shape, const void* params) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = queue.stream;
  config.attrs = attributes.data();
  if (queue.gpu.hopper) config.numAttrs = shape.cluster_size > 1 ? 2 : 1;
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

unsigned looping_grid(int64_t blocks, const Gpu& gpu, int sm_limit) {
  return static_cast<unsigned>(
      std::min<int64_t>(blocks, sm_limit < gpu.sm_count ? sm_limit : std::numeric_limits<int>::max()));
}

}  // namespace ridgeline::gpu
