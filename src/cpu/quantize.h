#pragma once

#include "plan/quantize/problem.h"

namespace ridgeline::cpu {

void quantize(const QuantizeProblem& problem, int threads);
void dequantize(const DequantizeProblem& problem, int threads);

}  // namespace ridgeline::cpu
