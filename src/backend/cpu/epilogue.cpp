// The CPU's GEMM epilogue: bias, activation, gate and residual.
#include "backend/cpu/epilogue.h"

#include <array>

#include "backend/cpu/activation.h"
#include "backend/cpu/vectorised.h"

namespace ridgeline::cpu {

void add_scaled(const Matrix& addend, float scale, const Block& row, float* values) {
  if (!addend.present()) return;
  std::array<float, kMaxEpilogueColumns> terms;
  pack_rows(addend, row, terms.data(), 0);
  vectorised([&, scale, count = row.columns] {
    for (int i = 0; i < count; ++i) values[i] += scale * terms[i];
  });
}

void apply_epilogue(const Epilogue& epilogue, const Matrix& out, const Block& row, float* values, float* up) {
  for (int i = 0; i < row.columns && epilogue.alpha != 1; ++i) values[i] *= epilogue.alpha;
  add_scaled(epilogue.bias, epilogue.bias_scale, row, values);
  activate(epilogue.activation, values, row.columns);
  if (epilogue.activation.gated()) {
    for (int i = 0; i < row.columns; ++i) up[i] *= epilogue.alpha;
    add_scaled(epilogue.bias_up, epilogue.bias_scale, row, up);
    for (int i = 0; i < row.columns; ++i) values[i] *= gate_factor<LibraryMath>(up[i], epilogue.activation);
  }
  if (epilogue.scale.present()) {
    std::array<float, kMaxEpilogueColumns> factors;
    pack_rows(epilogue.scale, row, factors.data(), 0);
    for (int i = 0; i < row.columns; ++i) values[i] *= factors[i];
  }
  add_scaled(epilogue.residual, epilogue.residual_scale, row, values);
  if (epilogue.relu_after_residual) activate({ActivationKind::kRelu}, values, row.columns);
  store_row(out, row, values);
}

}  // namespace ridgeline::cpu
