// Models what compilers do to a workload. Each kernel of Inductor's does a run of passes in one trip through
// memory.
#pragma once

#include <span>

#include "sim/fusion.h"
#include "sim/profile.h"

namespace ridgeline::sim {

// Joins the passes that `fusions` still keeps. One pass of each run gets the run's kernel as its `whole`.
void join_passes(std::span<const Work> works, std::span<Fusion> fusions);

// Adds what ridgeline's back end does around a convolution by default: it pads as it loads, and its epilogue
// takes a batch norm, and a ReLU after a residual.
void fold_into_convolutions(std::span<const Work> works, std::span<Fusion> fusions);

// Adds what ridgeline's back end does to a linear layer that feeds another. It composes their weights if
// nothing is between them, and otherwise runs them as a fused MLP where that is faster.
void join_linear_layers(std::span<const Work> works, std::span<Fusion> fusions, const Profile& device);

// Replaces what lies between a router's GEMM and the sum over a token's experts by the kernels of `moe`: a
// gather, the two grouped GEMMs, and that sum.
void fold_into_experts(std::span<const Work> works, std::span<Fusion> fusions);

// Takes back the fusions that only ridgeline's kernels can do, which are those into an epilogue.
void drop_epilogues(std::span<Fusion> fusions);

}  // namespace ridgeline::sim
