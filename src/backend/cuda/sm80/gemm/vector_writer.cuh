// The epilogue of a thread that holds the same vector of columns in several rows.
#pragma once

#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "problem/gemm/problem.h"

namespace ridgeline::gpu::portable {

class VectorWriter {
 public:
  // `first` is the thread's first vector, and must not be empty.
  RL_DEVICE VectorWriter(const GemmProblem& problem, const VectorSpan& first)
      : problem_(problem), vector_(first) {
    load_biases();
  }

  // Whether `write_plain` will do: whole, aligned vectors of that type, with at most a bias.
  template <Dtype kDtype>
  RL_DEVICE bool is_plain() const {
    const Epilogue& epilogue = problem_.epilogue;
    const Matrix& out = problem_.out;
    return epilogue.activation.kind == ActivationKind::kNone && !epilogue.residual.present() &&
           epilogue.bias.row_stride == 0 && out.dtype == kDtype && vector_.length == kVectorValues &&
           out.row_stride % kVectorValues == 0 &&
           holds_vector<Words<PackedVector<kDtype>::kBytes>>(out, address_of(0));
  }

  RL_DEVICE std::byte* address_of(int64_t row) const {
    return problem_.out.address(vector_.batch, row, vector_.column);
  }

  template <Dtype kDtype>
  RL_DEVICE void write_plain(std::byte* address, VectorValues& values) const {
    add_bias(values);
    PackedVector<kDtype>::rounded(values).store(address);
  }

  RL_DEVICE void write(int64_t row, VectorValues& values, VectorValues& up) {
    const Epilogue& epilogue = problem_.epilogue;
    vector_.row = row;
    if (epilogue.bias.row_stride != 0) [[unlikely]]
      load_biases();
    add_bias(values);
    visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) {
#pragma unroll
      for (float& value : values) value = function(value);
    });
    if (problem_.gated()) {
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i)
        values[i] *= gate_factor<ptx::FastMath>(epilogue.alpha * up[i] + up_bias_[i], epilogue.activation);
    }
    if (epilogue.residual.present()) {
      VectorValues residual;
      load_vector(epilogue.residual, vector_, residual);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) values[i] += epilogue.residual_scale * residual[i];
      if (epilogue.relu_after_residual) {
#pragma unroll
        for (float& value : values) value = ptx::FastMath::at_least(value, 0.0F);
      }
    }
    store_vector(problem_.out, vector_, values);
  }

 private:
  RL_DEVICE void add_bias(VectorValues& values) const {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = problem_.epilogue.alpha * values[i] + bias_[i];
  }

  RL_DEVICE void load_bias(const Matrix& bias, VectorValues& terms) const {
    if (bias.present()) load_vector(bias, vector_, terms);
    // Adding -0 changes no value.
#pragma unroll
    for (float& term : terms) term = bias.present() ? problem_.epilogue.bias_scale * term : -0.0F;
  }

  RL_DEVICE void load_biases() {
    load_bias(problem_.epilogue.bias, bias_);
    load_bias(problem_.epilogue.bias_up, up_bias_);
  }

  const GemmProblem& problem_;
  VectorSpan vector_;
  VectorValues bias_ = {};
  VectorValues up_bias_ = {};
};

}  // namespace ridgeline::gpu::portable
