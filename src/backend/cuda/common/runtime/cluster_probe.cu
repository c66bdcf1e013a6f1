// Asks the driver how many thread block clusters fit on the device.
#include "backend/cuda/common/runtime/cluster_probe.h"

#include "backend/cuda/common/runtime/driver.h"
#include "backend/cuda/plan/gpu.h"

namespace ridgeline::gpu {
namespace {

// This kernel is never launched: the occupancy query needs one to ask about.
__global__ void probe() {}

}  // namespace

int count_resident_clusters(int cluster_size) {
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperSharedBytes),
        "querying cluster occupancy");
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(cluster_size);
  config.blockDim = dim3(1);
  config.dynamicSmemBytes = kHopperSharedBytes;
  config.attrs = &cluster;
  config.numAttrs = 1;
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, probe, &config), "querying cluster occupancy");
  return count;
}

}  // namespace ridgeline::gpu
