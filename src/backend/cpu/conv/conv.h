// Convolutions. The bits of a result depend on the method, but not on `threads` or the other images.
#pragma once

#include <span>

#include "backend/cpu/conv/lines.h"
#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu {

void depthwise_conv(const ConvProblem& problem, const Microkernel& kernel, int threads);

void direct_conv(const ConvProblem& problem, const Microkernel& kernel, int threads);

inline constexpr int kMostDirectWindows = 288;

// At most kMostDirectWindows in all, by filters of one group.
void convolve_directly(const ConvProblem& problem, std::span<const Line> lines, Channels filters,
                       const Microkernel& kernel);

bool winograd_is_faster(const ConvProblem& problem, bool batch_invariant);
size_t winograd_workspace_bytes(const ConvProblem& problem);
void winograd_conv(const ConvProblem& problem, const Microkernel& kernel, int threads, std::byte* workspace);

}  // namespace ridgeline::cpu
