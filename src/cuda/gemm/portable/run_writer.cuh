// The epilogue of a thread that has the same run of columns in several rows.
#pragma once

#include "cuda/quantize/packed_run.cuh"
#include "plan/gemm/problem.h"

namespace ridgeline::gpu::portable {

class RunWriter {
 public:
  // `first` is the first of those runs, and is not empty.
  RL_DEVICE RunWriter(const GemmProblem& problem, const Run& first) : problem_(problem), run_(first) {
    load_biases();
  }

  RL_DEVICE void write(int64_t row, RunValues& values, RunValues& up) {
    const Epilogue& epilogue = problem_.epilogue;
    run_.row = row;
    if (epilogue.bias.row_stride != 0) [[unlikely]]
      load_biases();
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) values[i] = epilogue.alpha * values[i] + bias_[i];
    visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
    if (problem_.gated()) {
#pragma unroll
      for (int i = 0; i < kRunValues; ++i)
        values[i] *= gate_factor<ptx::FastMath>(epilogue.alpha * up[i] + up_bias_[i], epilogue.activation);
    }
    if (epilogue.residual.present()) {
      RunValues residual;
      load_run(epilogue.residual, run_, residual);
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) values[i] += epilogue.residual_scale * residual[i];
    }
    store_run(problem_.out, run_, values);
  }

 private:
  RL_DEVICE void load_bias(const Matrix& bias, RunValues& terms) const {
    if (bias.present()) load_run(bias, run_, terms);
    // Adding -0 changes no value.
#pragma unroll
    for (float& term : terms) term = bias.present() ? problem_.epilogue.bias_scale * term : -0.0F;
  }

  RL_DEVICE void load_biases() {
    load_bias(problem_.epilogue.bias, bias_);
    load_bias(problem_.epilogue.bias_up, up_bias_);
  }

  const GemmProblem& problem_;
  Run run_;
  RunValues bias_ = {};
  RunValues up_bias_ = {};
};

}  // namespace ridgeline::gpu::portable
