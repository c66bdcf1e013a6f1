// Workloads for one step of well-known models in 16 bits, operation by operation, as diffusers and
// transformers run them.
#pragma once

#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

// `side` is the height and width of the latent, and a multiple of 8.
std::vector<Work> stable_diffusion_15(int64_t batch, int64_t side, int64_t tokens);
std::vector<Work> stable_diffusion_xl(int64_t batch, int64_t side, int64_t tokens);
std::vector<Work> flux(int64_t batch, int64_t side, int64_t tokens);

// Wan 1.3B, on so many tokens of video and 512 of text.
std::vector<Work> wan(int64_t batch, int64_t tokens);

// Llama 3 8B: the prefill of a prompt, and the step that decodes a token after so many.
std::vector<Work> llama(int64_t batch, int64_t tokens);
std::vector<Work> llama_decode(int64_t batch, int64_t tokens);

}  // namespace ridgeline::sim
