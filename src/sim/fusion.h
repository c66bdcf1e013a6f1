// Which operations a fusing library would not launch. Shapes do not say where data flows, so this goes by
// order and size.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

enum class Fate : uint8_t {
  kKept,
  kEpilogue,       // Of a recent product or group norm.
  kLayoutCopy,     // Which a kernel that takes any strides does without.
  kAttentionPart,  // Of attention that is written as two products and a softmax.
  kNormPart,       // Of an RMS norm that is spelled out.
};

struct Fusion {
  Fate fate = Fate::kKept;
  Class work_class = Class::kElementwise;
  std::optional<Work> whole;  // With one of the parts: what stands for all.
  // What its epilogue has taken in.
  bool activates = false;
  bool transcendental = false;  // That activation is.
  bool adds_residual = false;
};

std::vector<Fusion> find_fusions(std::span<const Work> works);

}  // namespace ridgeline::sim
