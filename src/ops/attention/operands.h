// Brings quantised q, k and v into a form that the back end's kernels take, with copies in the workspace.
#pragma once

#include "ops/attention/attention_rules.h"

namespace ridgeline::attention {

class Operands {
 public:
  // Adds the problems that make the copies. A paged cache is never copied.
  Operands(const Arguments& arguments, Layouts layouts, bool paged, Program& program);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  ~Operands() = default;

  // The call's arguments, with the copies in place of q, k and v.
  const Arguments& arguments() const { return arguments_; }

 private:
  void quantize(Input which, int64_t block_rows, Program& program);
  void dequantize(Input which, Program& program);

  Arguments arguments_;
  Dtype dtype_;
  Quantized parts_[2];
  Tensor quantized_[2];
  Tensor plain_[3];
};

}  // namespace ridgeline::attention
