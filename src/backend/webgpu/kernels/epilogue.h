// The parameters of shaders/activation.wgsl and shaders/epilogue.wgsl.
#pragma once

#include "backend/webgpu/launch/dispatch.h"
#include "core/epilogue.h"

namespace ridgeline::webgpu {

inline Dispatch& add_activation(Dispatch& dispatch, const Activation& activation) {
  return dispatch.integer("activation", static_cast<int>(activation.kind))
      .real("gate_alpha", activation.alpha)
      .real("gate_limit", activation.limit)
      .real("up_offset", activation.up_offset);
}

// The caller adds the arrays `bias` and `residual`.
inline Dispatch& add_epilogue(Dispatch& dispatch, const Epilogue& epilogue) {
  return add_activation(dispatch, epilogue.activation)
      .constant("GATED", epilogue.activation.gated() ? 1 : 0)
      .real("alpha", epilogue.alpha)
      .real("bias_scale", epilogue.bias_scale)
      .real("residual_scale", epilogue.residual_scale)
      .integer("relu_after_residual", epilogue.relu_after_residual ? 1 : 0);
}

}  // namespace ridgeline::webgpu
