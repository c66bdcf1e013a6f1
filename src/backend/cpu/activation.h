// Applies an activation function to an array of floats.
#pragma once

#include "core/activation.h"

namespace ridgeline::cpu {

// Works in place. For a gated activation, it applies only the gate's function.
void activate(const Activation& activation, float* values, int count);

}  // namespace ridgeline::cpu
