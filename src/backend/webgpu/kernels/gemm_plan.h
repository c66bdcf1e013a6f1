// The tiles of the two GEMM kernels, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "backend/options.h"
#include "backend/webgpu/runtime/connection.h"

namespace ridgeline::webgpu {

struct GemmSizes {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool gated = false;
  bool half_operands = false;  // Both are float16.
};

// How a matrix kernel's workgroup is made of subgroups, and those of fragments.
struct MatrixTile {
  int subgroups_m = 0;
  int subgroups_n = 0;
  int fragments_m = 0;
  int fragments_n = 0;
};

struct GemmConfig {
  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  MatrixTile matrix = {};  // Zeros for the plain kernel.
  int splits = 1;
  double microseconds = 0;

  bool uses_matrices() const { return matrix.subgroups_m > 0; }
  int64_t tiles(const GemmSizes& sizes) const;
  std::string tile_name() const;
  std::string name() const;
};

inline constexpr GemmConfig kSmallestPlainConfig{64, 64, 32};

bool can_use_matrices(const Capabilities& device, bool half_operands);

// Every configuration that can run the GEMM, the fastest by the cost model first.
std::vector<GemmConfig> gemm_configs(const GemmSizes& sizes, const Capabilities& device,
                                     const Options& options);

}  // namespace ridgeline::webgpu
