// Plain loops for `pointwise` and `softmax`. They define what the WebGPU kernels compute, and are not tuned,
// since every framework has faster ones for the CPU.
#include <cmath>
#include <cstring>

#include "backend/cpu/registry.h"
#include "problem/norm/problem.h"
#include "problem/pointwise/problem.h"

namespace ridgeline::cpu {
namespace {

template <class Kind, class Visit>
void for_each_row(const Kind& problem, Visit&& visit) {
  for (int64_t matrix = 0; matrix < problem.batch_sizes.outer * problem.batch_sizes.inner; ++matrix) {
    for (int64_t row = 0; row < problem.rows; ++row) visit(problem.batch_sizes.at(matrix), row);
  }
}

float evaluate(const PointwiseProblem& problem, float a, float b) {
  switch (problem.function) {
    case PointwiseFunction::kCopy: break;
    case PointwiseFunction::kAdd: return a + b;
    case PointwiseFunction::kSubtract: return a - b;
    case PointwiseFunction::kMultiply: return a * b;
    case PointwiseFunction::kDivide: return a / b;
    case PointwiseFunction::kSigmoid: return 1 / (1 + std::exp(-a));
    case PointwiseFunction::kTanh: return std::tanh(a);
    case PointwiseFunction::kActivate:
      visit_activation<LibraryMath>(problem.activation, [&](auto function) { a = function(a); });
  }
  return a;
}

void pointwise(const PointwiseProblem& problem, const Context& /*context*/) {
  for_each_row(problem, [&](BatchIndex batch, int64_t row) {
    for (int64_t column = 0; column < problem.columns; ++column) {
      if (problem.copies_bits()) {
        std::memmove(problem.out.address(batch, row, column), problem.a.address(batch, row, column),
                     size_of(problem.a.dtype));
        continue;
      }
      const float b = problem.b.present() ? problem.b.load(batch, row, column) : problem.scalar;
      problem.out.store(batch, row, column, evaluate(problem, problem.a.load(batch, row, column), b));
    }
  });
}

void softmax(const SoftmaxProblem& problem, const Context& /*context*/) {
  for_each_row(problem, [&](BatchIndex batch, int64_t row) {
    const auto score = [&](int64_t column) -> double { return problem.x.load(batch, row, column); };
    double row_max = score(0);
    for (int64_t column = 1; column < problem.columns; ++column) row_max = std::fmax(row_max, score(column));
    double sum = 0;
    for (int64_t column = 0; column < problem.columns; ++column) sum += std::exp(score(column) - row_max);
    for (int64_t column = 0; column < problem.columns; ++column)
      problem.out.store(batch, row, column, static_cast<float>(std::exp(score(column) - row_max) / sum));
  });
}

const Registration<PointwiseProblem> kPointwise({pointwise});
const Registration<SoftmaxProblem> kSoftmax({softmax});

}  // namespace
}  // namespace ridgeline::cpu
