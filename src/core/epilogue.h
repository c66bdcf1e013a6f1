// The GEMM epilogue: what happens to the fp32 accumulators before they are rounded, once, into the result.
//
//   activation(alpha * acc + bias_scale * bias) * scale + residual_scale * residual
//
// A ReLU may follow the residual, as in a ResNet's blocks. Each multiplication and addition is rounded on its
// own (no fused multiply-add), so a term gives the same bits whether it arrives as a bias or as a residual.
#pragma once

#include "core/activation.h"
#include "core/matrix.h"

namespace ridgeline {

struct Epilogue {
  float alpha = 1.0F;
  float bias_scale = 1.0F;
  float residual_scale = 1.0F;
  Activation activation;
  bool relu_after_residual = false;  // Set only if there is a residual.
  bool scale_comes_first = false;    // It then multiplies acc instead, as a batch norm's factor does.
  Matrix bias;     // Constant along its rows or along its columns: one of those strides is 0.
  Matrix bias_up;  // The bias of the up projection of a gated GEMM.
  Matrix residual;
  Matrix scale;  // A back end is given one only if its `fuses` has accepted the problem.

  // Applies an epilogue with no scale to one element, for kernels that do not keep a tile in registers.
  template <class Math = LibraryMath>
  RL_HOST_DEVICE float apply(BatchIndex batch, int64_t row, int64_t column, float acc, float up_acc) const {
    float value = alpha * acc;
    if (bias.present()) value += bias_scale * bias.load(batch, row, column);
    visit_activation<Math>(activation, [&](auto function) { value = function(value); });
    if (activation.gated()) {
      float up = alpha * up_acc;
      if (bias_up.present()) up += bias_scale * bias_up.load(batch, row, column);
      value *= gate_factor<Math>(up, activation);
    }
    if (residual.present()) value += residual_scale * residual.load(batch, row, column);
    return relu_after_residual ? Math::at_least(value, 0.0F) : value;
  }
};

template <class Visit>
void for_each_address(Epilogue& epilogue, Visit&& visit) {
  auto& [alpha, bias_scale, residual_scale, activation, relu_after_residual, scale_comes_first, bias, bias_up,
         residual, scale] = epilogue;
  for (Matrix* matrix : {&bias, &bias_up, &residual, &scale}) visit(matrix->data);
}

}  // namespace ridgeline
