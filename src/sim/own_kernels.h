// The times of ridgeline's kernels on Hopper, by the cost models that choose them.
#pragma once

#include <optional>

#include "sim/fusion.h"
#include "sim/profile.h"

namespace ridgeline::sim {

// None for what the torch.compile back end leaves to PyTorch.
std::optional<double> own_microseconds(const Work& work, const Fusion& fusion, const Profile& device);

}  // namespace ridgeline::sim
