#include "backend/cuda/plan/gemm/mixed_cost_model.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/plan/gemm/tiles.h"

namespace ridgeline {

double estimate_mixed_microseconds(const GemmShape& shape, const HopperConfig& config, const Gpu& gpu) {
  const Tile& tile = kTiles[config.tile];
  const TileGrid grid = tile_grid(shape, tile);
  const double waves = ceil_div(count_clusters(grid, config.cluster).steps, config.clusters);
  const double k =
      ceil_div(grid.k_stages, config.cluster.splits) * stage_k(tile, shape.dtype, shape.weight_form);
  const double cycles = std::max(tile.rows / 2.0, tile.consumers == 2 ? 40.0 : 30.0) + 4;
  const double on_chip =
      waves * (k / 16 * tile.columns / 64 * cycles * 0.00058 + 0.5 + tile.rows * tile.columns / 30000.0);
  return 2 + std::max(on_chip, 1e6 * shape.b_bytes() * shape.batch_inner / gpu.bytes_per_second) +
         0.1 * on_chip + 0.3 * config.cluster.splits;
}

}  // namespace ridgeline
