#include "ops/attention/operands.h"

#include "ops/quantize/quantize.h"

namespace ridgeline::attention {

Operands::Operands(const Arguments& arguments, Layouts layouts, bool paged, Program& program)
    : arguments_(arguments), dtype_(working_dtype(arguments)) {
  if (paged) {
    dequantize(kQ, program);
    return;
  }
  // A kernel folds these scales into the softmax's exponent, so all the keys of a row must share one.
  if (arguments.flag(kQuantizeInput)) {
    quantize(kQ, 1, program);
    quantize(kK, -1, program);
  }
  dequantize(kV, program);
  if (has_row_scales(*arguments_.inputs[kQ]) && has_row_scales(*arguments_.inputs[kK]) &&
      program.fuses(problem_of(arguments_, layouts)))
    return;
  dequantize(kQ, program);
  dequantize(kK, program);
}

void Operands::quantize(Input which, int64_t block_rows, Program& program) {
  const Tensor& source = *arguments_.inputs[which];
  if (source.empty()) return;
  const Scheme scheme{Format::kFp8E4m3, block_rows, block_rows == 1 ? source.shape.back() : -1};
  quantized_[which] = program.temporary(source.shape, {scheme, Dtype::kFloat32}, parts_[which]);
  lower_quantize(source, quantized_[which], {}, program);
  arguments_.inputs[which] = &quantized_[which];
}

void Operands::dequantize(Input which, Program& program) {
  const Tensor& source = *arguments_.inputs[which];
  if (source.parts == nullptr) return;
  plain_[which] = program.temporary(source.shape, dtype_);
  if (!source.empty()) lower_dequantize(source, plain_[which], program);
  arguments_.inputs[which] = &plain_[which];
}

}  // namespace ridgeline::attention
