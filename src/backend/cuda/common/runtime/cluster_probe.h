// The occupancy query for thread block clusters.
#pragma once

namespace ridgeline::gpu {

// Returns how many clusters of this size the current Hopper device runs at once, at one block an SM.
int count_resident_clusters(int cluster_size);

}  // namespace ridgeline::gpu
