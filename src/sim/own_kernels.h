// Predicts the times of ridgeline's kernels on Hopper, by the cost models that choose them.
#pragma once

#include <optional>

#include "sim/fusion.h"
#include "sim/profile.h"

namespace ridgeline::sim {

// Returns nothing for an operation that the torch.compile back end leaves to PyTorch.
std::optional<double> own_microseconds(const Work& work, const Fusion& fusion, const Profile& device);

// Whether `mlp` runs that layer and a next one with so many outputs in one kernel.
bool fuses_mlp(const Work& layer, int64_t outputs, const Profile& device);

}  // namespace ridgeline::sim
