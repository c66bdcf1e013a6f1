// The problems of quantising and dequantising a batch of matrices.
#pragma once

#include "core/arithmetic.h"
#include "core/scale_rule.h"

namespace ridgeline {

struct Conversion {
  int64_t rows = 0;
  int64_t columns = 0;
  BatchIndex batch_sizes{1, 1};
  Matrix plain;
  Operand quantized;

  RL_HOST_DEVICE int64_t batch_count() const { return batch_sizes.outer * batch_sizes.inner; }
};

template <class Visit>
void for_each_address(Conversion& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, plain, quantized] = problem;
  visit(plain.data);
  for_each_address(quantized, visit);
}

// Reads the global scale, if there is one, and writes the block scales. The matrices may be empty, as long as
// they have a scale. The quantised values may be absent, and are otherwise packed along rows, as the scales
// are.
struct QuantizeProblem : Conversion {
  ScaleRule rule;
  Matrix given_scale = {};  // If present, this one value is every block's scale, and no maximum is needed.

  RL_HOST_DEVICE BlockScale scale_for(uint32_t amax_bits, float global) const {
    if (!given_scale.present()) return rule.choose(amax_bits, global);
    const float scale = given_scale.load({}, 0, 0);
    return {scale, 1.0F / scale};
  }

  RL_HOST_DEVICE int64_t row_blocks() const { return count(rows, quantized.block_rows); }
  RL_HOST_DEVICE int64_t column_blocks() const { return count(columns, quantized.block_columns); }
  RL_HOST_DEVICE int64_t block_count() const { return batch_count() * row_blocks() * column_blocks(); }
  RL_HOST_DEVICE static int64_t count(int64_t size, int64_t block) {
    return block == kWholeAxis ? 1 : ceil_div(size, block);
  }
};

template <class Visit>
void for_each_address(QuantizeProblem& problem, Visit&& visit) {
  for_each_address(static_cast<Conversion&>(problem), visit);
  visit(problem.given_scale.data);
}

// The scales may be absent, in which case the values are only upcast.
struct DequantizeProblem : Conversion {};

}  // namespace ridgeline
