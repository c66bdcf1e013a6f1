// The kernel of `sum`. A team of threads reduces each result, in an order that depends only on the shape and
// the strides.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/runtime/launch.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sum/block_sum.cuh"
#include "problem/sum/problem.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 16;  // This many loads from each thread keep the memory busy at any strides.
constexpr int kBlocksPerSm = 4;     // This occupancy leaves registers for all of those loads.

struct Params {
  SumProblem problem;
  int64_t results;
  FastDivisor team;
  FastDivisor teams;  // The number of teams in a block.
};

// Much of what the previous kernel wrote is then still in L2 when its turn comes.
template <Dtype kDtype>
RL_DEVICE auto stream_term(const std::byte* address) {
  if constexpr (kDtype == Dtype::kFloat64) {
    return ptx::load_evict_first<double>(address);
  } else {
    using Bits = std::conditional_t<size_of(kDtype) == 2, uint16_t, uint32_t>;
    return upcast(ptx::load_evict_first<Bits>(address), kDtype);
  }
}

template <Dtype kDtype>
RL_DEVICE double add_up(const std::byte* address, int64_t step, int count) {
  double sum = 0;
  decltype(stream_term<kDtype>(address)) terms[kLoadsInFlight];
  for (; count >= kLoadsInFlight; count -= kLoadsInFlight) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, address += step) terms[i] = stream_term<kDtype>(address);
#pragma unroll
    for (const auto term : terms) sum += term;
  }
  if (count <= 0) return sum;
  // The last term is read again in place of absent ones, since a conditional load would be waited for at
  // once.
#pragma unroll
  for (int i = 0; i < kLoadsInFlight - 1; ++i)
    terms[i] = stream_term<kDtype>(address + smaller(i, count - 1) * step);
#pragma unroll
  for (int i = 0; i < kLoadsInFlight - 1; ++i) sum += i < count ? terms[i] : 0;
  return sum;
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) sum_terms(const __grid_constant__ Params params) {
  const SumProblem& problem = params.problem;
  const int size = params.team.divisor();
  const int teams = params.teams.divisor();
  // Neighbouring threads read neighbouring values.
  const auto [slow, fast] =
      (problem.across ? params.teams : params.team).divide(static_cast<int>(threadIdx.x));
  const int member = problem.across ? slow : fast;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t first = int64_t{blockIdx.x} * teams; first < params.results;
       first += int64_t{gridDim.x} * teams) {
    const int64_t result = first + (problem.across ? fast : slow);
    const SumProblem::Terms terms = result < params.results ? problem.terms_of(result) : SumProblem::Terms{};
    const int count = params.team.divide(static_cast<int>(terms.count) + size - 1 - member).quotient;
    const double own = add_up<kDtype>(terms.first + member * problem.step, size * problem.step, count);
    const double sum = team_sum<kThreads>(own, member, size, problem.across ? teams : 1);
    if (member == 0 && result < params.results) store_sum(terms.result, problem.out_dtype, sum);
  }
}

void launch_sum(const Queue& queue, const SumProblem& problem, int sm_limit) {
  const auto useful = std::bit_ceil<unsigned>(ceil_div(problem.chunk_length, kLoadsInFlight));
  const int team = std::min<int>(useful, problem.across ? kThreads / 32 : kThreads);
  const Params params{problem, problem.results(), FastDivisor(team), FastDivisor(kThreads / team)};
  visit_summed_dtype(problem.dtype, [&](auto type) {
    launch(queue, reinterpret_cast<const void*>(&sum_terms<decltype(type)::kValue>),
           {looping_grid(ceil_div(params.results, kThreads / team), queue.gpu, sm_limit), kThreads}, &params);
  });
}

const Registration kSumKernel(simple_kernel<SumProblem, launch_sum>("sum"));

}  // namespace
}  // namespace ridgeline::gpu
