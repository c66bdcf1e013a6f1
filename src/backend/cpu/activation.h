#pragma once

#include "core/activation.h"

namespace ridgeline::cpu {

// In place. Of a gated activation, this is the gate's function alone.
void activate(const Activation& activation, float* values, int count);

}  // namespace ridgeline::cpu
