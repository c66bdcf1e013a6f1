// Workloads for one step of well-known models in 16 bits, operation by operation, as diffusers and
// transformers run them.
#pragma once

#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

// `side` is the height and width of the latent, and a multiple of 8.
std::vector<Work> stable_diffusion_15(int64_t batch, int64_t side, int64_t tokens);
std::vector<Work> stable_diffusion_xl(int64_t batch, int64_t side, int64_t tokens);

// The prefill of a prompt by Llama 3 8B.
std::vector<Work> llama(int64_t batch, int64_t tokens);

}  // namespace ridgeline::sim
