// The problems that layer norm, RMS norm, group norm and softmax are lowered to. None is ever empty.
#pragma once

#include "core/activation.h"
#include "core/scale_rule.h"

namespace ridgeline {

// kVariance is a layer norm and kMeanSquare an RMS norm. kNone leaves the values as they are, for a copy or a
// pass that only scales and adds.
enum class RowStatistic : uint8_t { kVariance, kMeanSquare, kNone };

// sum = x + residual, rounded to sum's type; then out = activation(normalised(sum) * (weight + weight_offset)
// + bias), row by row. All arrays but x and out are optional, and `sum` goes with `residual`.
struct RowNormProblem {
  static constexpr int kScaleColumns = 128;

  int64_t rows = 0;
  int64_t columns = 0;
  BatchIndex batch_sizes{1, 1};
  RowStatistic statistic = RowStatistic::kVariance;
  float epsilon = 0;
  float weight_offset = 0;
  float least_variance = 0;  // Epsilon is added first.
  Activation activation;
  bool scales_whole_rows = false;  // Otherwise an FP8 scale covers kScaleColumns.
  Matrix x;
  Matrix residual;
  Matrix weight;
  Matrix bias;
  Matrix sum;
  Matrix out;
  Matrix out_scales;  // If present, `out` is E4M3, and these are its fp32 scales, as `quantize` makes them.

  RL_HOST_DEVICE int64_t all_rows() const { return rows * batch_sizes.outer * batch_sizes.inner; }
  struct Place {
    BatchIndex batch;
    int64_t row;
  };
  RL_HOST_DEVICE Place place_of(int64_t index) const {
    return index < rows ? Place{{}, index} : Place{batch_sizes.at(index / rows), index % rows};
  }
  // A NaN stays NaN.
  RL_HOST_DEVICE float with_epsilon(float variance) const {
    return variance + epsilon < least_variance ? least_variance : variance + epsilon;
  }
  // Adding -0 keeps the sign of a zero.
  RL_HOST_DEVICE float with_offset(float factor) const {
    return factor + (weight_offset == 0 ? -0.0F : weight_offset);
  }
  RL_HOST_DEVICE static ScaleRule scale_rule() { return {.largest = largest_value(Dtype::kFloat8E4m3)}; }
};

template <class Visit>
void for_each_address(RowNormProblem& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, statistic, epsilon, weight_offset, least_variance, activation,
         scales_whole_rows, x, residual, weight, bias, sum, out, out_scales] = problem;
  for (Matrix* matrix : {&x, &residual, &weight, &bias, &sum, &out, &out_scales}) visit(matrix->data);
}

// out = softmax(x), row by row.
struct SoftmaxProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  BatchIndex batch_sizes{1, 1};
  Matrix x;
  Matrix out;
};

template <class Visit>
void for_each_address(SoftmaxProblem& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, x, out] = problem;
  for (Matrix* matrix : {&x, &out}) visit(matrix->data);
}

// out = activation(normalised(x) * weight + bias), over each group's channels and all pixels of an image. The
// matrices' outer batch index is the image, their rows are pixels and their columns channels.
struct GroupNormProblem {
  int64_t images = 0;
  int64_t pixels = 0;
  int64_t groups = 0;
  int64_t channels = 0;  // The channels in each group.
  float epsilon = 0;
  Activation activation;
  Matrix x;
  Matrix weight;
  Matrix bias;
  Matrix out;
};

template <class Visit>
void for_each_address(GroupNormProblem& problem, Visit&& visit) {
  auto& [images, pixels, groups, channels, epsilon, activation, x, weight, bias, out] = problem;
  for (Matrix* matrix : {&x, &weight, &bias, &out}) visit(matrix->data);
}

}  // namespace ridgeline
