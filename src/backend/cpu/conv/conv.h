// The CPU's convolution algorithms. The bits of a result depend on the algorithm, but not on `threads` or on
// the other images.
#pragma once

#include <span>

#include "backend/cpu/conv/lines.h"
#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu {

void depthwise_conv(const ConvProblem& problem, const Microkernel& kernel, int threads);

void direct_conv(const ConvProblem& problem, const Microkernel& kernel, int threads);

inline constexpr int kMaxDirectWindows = 288;

// Computes these lines of output on the calling thread. They have at most kMaxDirectWindows pixels in all,
// and the filters belong to one group.
void convolve_directly(const ConvProblem& problem, std::span<const Line> lines, Channels filters,
                       const Microkernel& kernel);

bool winograd_is_faster(const ConvProblem& problem, bool batch_invariant);
size_t winograd_workspace_bytes(const ConvProblem& problem);
void winograd_conv(const ConvProblem& problem, const Microkernel& kernel, int threads, std::byte* workspace);

}  // namespace ridgeline::cpu
