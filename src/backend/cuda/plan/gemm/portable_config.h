// The portable product's configurations, and how long each takes.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/hopper_config.h"
#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {

struct PortableConfig {
  int tile = 0;    // Index into kPortableTiles.
  int splits = 1;  // Of K. Each leaves its sums in the workspace, and a second kernel adds them up.
};

// What A needs if B is to be widened in registers. Empty unless B can be read where it lies.
std::optional<Arithmetic> arithmetic_in_registers(const GemmProblem& problem);

// The length of the runs along K in which neither operand's scale changes.
int scaled_run(const GemmProblem& problem);

TileGrid tile_grid(const GemmShape& shape, const PortableConfig& config);

// The sums of a split product. The outer batch index is the split, and the inner one the half of a gate.
Matrix partial_sums_layout(const GemmShape& shape);
size_t partial_sums_bytes(const GemmShape& shape, const PortableConfig& config);

std::vector<PortableConfig> legal_portable_configs(const GemmShape& shape);
double estimate_microseconds(const GemmShape& shape, const PortableConfig& config, const Gpu& gpu);

std::string name_of(const PortableConfig& config, const GemmShape& shape);

}  // namespace ridgeline
