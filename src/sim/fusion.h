// Finds the operations that a library with fused kernels would not launch. Shapes do not say where data
// flows, so this goes by the operations' order and sizes.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

enum class Fate : uint8_t {
  kKept,
  kEpilogue,       // Fused into the epilogue of a recent GEMM, convolution or group norm.
  kLayoutCopy,     // A copy that a kernel which takes any strides does not need.
  kAttentionPart,  // Part of an attention that is written as two matmuls and a softmax.
  kNormPart,       // Part of an RMS norm that is written as separate operations.
  kExpertsPart,    // Part of the routing and the copies around a mixture of experts.
  kGenerated,      // Part of a run of passes for which Inductor generates one kernel.
};

struct Fusion {
  Fate fate = Fate::kKept;
  Class work_class = Class::kElementwise;
  // Set on one part of an attention, a norm or a run: the fused operation that replaces all the parts.
  std::optional<Work> whole;
  // What has been fused into this operation's epilogue.
  bool activates = false;
  bool transcendental = false;  // Whether the fused activation is transcendental.
  bool adds_residual = false;
  bool routes = false;     // The kernels that choose and sort the experts come before it.
  bool upsamples = false;  // A convolution reads its input before that is doubled.
  // Set on the first layer of a fused MLP, whose kernel also does the second: that layer's columns.
  int64_t mlp_outputs = 0;
};

std::vector<Fusion> find_fusions(std::span<const Work> works);

}  // namespace ridgeline::sim
