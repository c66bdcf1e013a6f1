// Chooses among the CPU's convolution algorithms: Winograd, depthwise and direct.
#include "backend/cpu/conv/conv.h"

#include "backend/cpu/registry.h"

namespace ridgeline::cpu {
namespace {

bool takes_winograd(const ConvProblem& problem, bool batch_invariant) {
  if (problem.algorithm == ConvAlgorithm::kDirect || problem.windows.span_frames()) return false;
  return problem.algorithm == ConvAlgorithm::kWinograd || winograd_is_faster(problem, batch_invariant);
}

size_t workspace_bytes(const ConvProblem& problem, const Options& options) {
  return takes_winograd(problem, options.batch_invariant) ? winograd_workspace_bytes(problem) : 0;
}

void convolve(const ConvProblem& problem, const Context& context) {
  if (takes_winograd(problem, context.batch_invariant))
    return winograd_conv(problem, context.kernel, context.threads, context.workspace);
  (problem.depthwise() ? depthwise_conv : direct_conv)(problem, context.kernel, context.threads);
}

const Registration<ConvProblem> kConv({convolve, workspace_bytes});

}  // namespace
}  // namespace ridgeline::cpu
