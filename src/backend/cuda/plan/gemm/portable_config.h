// The portable (mma.sync) GEMM's configurations, and its cost model.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/hopper_config.h"
#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {

struct PortableConfig {
  int tile = 0;  // Index into kPortableTiles.
  // Split-K parts. Each leaves partial sums in the workspace, and a second kernel reduces them.
  int splits = 1;
};

// How A must be staged if B is to be upcast in registers. Empty unless B can be read in place.
std::optional<Arithmetic> arithmetic_in_registers(const GemmProblem& problem);

// The length along K of the scale blocks within which neither operand's scale changes.
int common_scale_block_k(const GemmProblem& problem);

TileGrid tile_grid(const GemmShape& shape, const PortableConfig& config);

// The layout of split-K partial sums. The outer batch index is the split, and the inner one the half of a
// gate.
Matrix partial_sums_layout(const GemmShape& shape);
size_t partial_sums_bytes(const GemmShape& shape, const PortableConfig& config);

std::vector<PortableConfig> legal_portable_configs(const GemmShape& shape);
double estimate_microseconds(const GemmShape& shape, const PortableConfig& config, const Gpu& gpu);

std::string name_of(const PortableConfig& config, const GemmShape& shape);

}  // namespace ridgeline
