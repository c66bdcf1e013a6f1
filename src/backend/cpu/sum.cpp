// The CPU kernel that sums one axis of an array, in float64.
#include <algorithm>
#include <array>

#include "backend/cpu/microkernel.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "problem/sum/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kTermsPerTask = 1 << 18;
constexpr int kChains = 32;  // The independent chains of additions for one result.
// The results, adjacent in x, that an outer reduction computes together.
constexpr int kResultsAtOnce = 1024;

// sums[i] += the term at address + i * step
template <Dtype kDtype>
void accumulate(double* sums, int64_t count, const std::byte* address, int64_t step) {
  if (step == size_of(kDtype)) {
    for (int64_t i = 0; i < count; ++i) sums[i] += load_term<kDtype>(address + i * size_of(kDtype));
  } else {
    for (int64_t i = 0; i < count; ++i) sums[i] += load_term<kDtype>(address + i * step);
  }
}

template <Dtype kDtype>
void sum_inner(const SumProblem& problem, int64_t result) {
  const SumProblem::Terms terms = problem.terms_of(result);
  double sum = 0;
  int64_t done = 0;
  if (terms.count >= kChains) {
    std::array<double, kChains> chains{};
    const auto add_rounds = [&](int64_t step) {
      for (; done + kChains <= terms.count; done += kChains)
        accumulate<kDtype>(chains.data(), kChains, terms.first + done * step, step);
    };
    // With a constant step, the chains stay in registers.
    problem.step == size_of(kDtype) ? add_rounds(size_of(kDtype)) : add_rounds(problem.step);
    for (int half = kChains / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) chains[i] += chains[i + half];
    }
    sum = chains[0];
  }
  for (; done < terms.count; ++done) sum += load_term<kDtype>(terms.first + done * problem.step);
  store_sum(terms.result, problem.out_dtype, sum);
}

// Computes several results that are adjacent in x, and returns their number.
template <Dtype kDtype>
int64_t sum_outer(const SumProblem& problem, int64_t result, int64_t end) {
  const SumAxis& lanes = problem.lanes;
  const int64_t count = std::min({int64_t{kResultsAtOnce}, end - result, lanes.size - result % lanes.size});
  const SumProblem::Terms terms = problem.terms_of(result);
  std::array<double, kResultsAtOnce> sums;
  std::fill_n(sums.begin(), count, 0);
  for (int64_t term = 0; term < terms.count; ++term)
    accumulate<kDtype>(sums.data(), count, terms.first + term * problem.step, lanes.x_step);
  for (int64_t i = 0; i < count; ++i)
    store_sum(terms.result + i * lanes.out_step, problem.out_dtype, sums[i]);
  return count;
}

void sum(const SumProblem& problem, const Context& context) {
  const int64_t per_task =
      std::max<int64_t>(kTermsPerTask / problem.chunk_length, problem.across ? kResultsAtOnce : 1);
  visit_summed_dtype(problem.dtype, [&](auto type) {
    parallel_for(ceil_div(problem.results(), per_task), context.threads, [&](int64_t task) {
      vectorised(context.kernel, [&] {
        constexpr Dtype kDtype = decltype(type)::kValue;
        const int64_t end = std::min(problem.results(), (task + 1) * per_task);
        for (int64_t result = task * per_task; result < end;) {
          if (problem.across) {
            result += sum_outer<kDtype>(problem, result, end);
          } else {
            sum_inner<kDtype>(problem, result++);
          }
        }
      });
    });
  });
}

const Registration<SumProblem> kSum({sum});

}  // namespace
}  // namespace ridgeline::cpu
