// The kernels of `sum`. A team of threads reduces each result, in an order that depends only on the shape and
// the strides.
#include <algorithm>
#include <bit>
#include <cstring>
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
constexpr int kVectorsInFlight = 4;
constexpr int kRunBlocksPerSm = 6;
constexpr int kShortestRunBytes = 2 * kVectorsInFlight * kThreads * sizeof(uint4);

struct Params {
  SumProblem problem;
  int64_t results;
  FastDivisor team;
  FastDivisor teams;  // The number of teams in a block.
};

template <Dtype kDtype>
using Bits = std::conditional_t<kDtype == Dtype::kFloat64, double,
                                std::conditional_t<size_of(kDtype) == 2, uint16_t, uint32_t>>;

template <Dtype kDtype>
RL_DEVICE auto value_of(Bits<kDtype> bits) {
  if constexpr (kDtype == Dtype::kFloat64) {
    return bits;
  } else {
    return upcast(bits, kDtype);
  }
}

// Much of what the previous kernel wrote is then still in L2 when its turn comes.
template <Dtype kDtype>
RL_DEVICE auto stream_term(const std::byte* address) {
  return value_of<kDtype>(ptx::load_evict_first<Bits<kDtype>>(address));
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

// Adds up a thread's share of adjacent terms, 16 bytes at a time. The order is the same at any alignment.
template <Dtype kDtype>
RL_DEVICE double add_up_vectors(const std::byte* first, int count) {
  constexpr int kBytes = size_of(kDtype);
  constexpr int kTerms = sizeof(uint4) / kBytes;
  constexpr int kRoundTerms = kVectorsInFlight * kThreads * kTerms;
  const int own = static_cast<int>(threadIdx.x) * kTerms;
  double sum = 0;
  int done = 0;
  if (reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0) {
    for (; done + kRoundTerms <= count; done += kRoundTerms) {
      uint4 vectors[kVectorsInFlight];
#pragma unroll
      for (int i = 0; i < kVectorsInFlight; ++i)
        vectors[i] = ptx::load_evict_first<uint4>(first + (done + own + i * kThreads * kTerms) * kBytes);
#pragma unroll
      for (const uint4& vector : vectors) {
        Bits<kDtype> terms[kTerms];
        memcpy(terms, &vector, sizeof(vector));
#pragma unroll
        for (const auto term : terms) sum += value_of<kDtype>(term);
      }
    }
  }
  for (int start = done + own; start < count; start += kThreads * kTerms) {
    decltype(stream_term<kDtype>(first)) terms[kTerms];
#pragma unroll
    for (int i = 0; i < kTerms; ++i)
      terms[i] = stream_term<kDtype>(first + smaller(start + i, count - 1) * kBytes);
#pragma unroll
    for (int i = 0; i < kTerms; ++i) sum += start + i < count ? terms[i] : 0;
  }
  return sum;
}

// A block reduces each long run of adjacent terms.
template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, kDtype == Dtype::kFloat64 ? kBlocksPerSm : kRunBlocksPerSm)
    sum_runs(const __grid_constant__ Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t result = blockIdx.x; result < params.results; result += gridDim.x) {
    const SumProblem::Terms terms = params.problem.terms_of(result);
    const double own = add_up_vectors<kDtype>(terms.first, static_cast<int>(terms.count));
    const double sum = team_sum<kThreads>(own, static_cast<int>(threadIdx.x), kThreads, 1);
    if (threadIdx.x == 0) store_sum(terms.result, params.problem.out_dtype, sum);
  }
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
  const bool runs = !problem.across && problem.step == size_of(problem.dtype) &&
                    problem.chunk_length * problem.step >= kShortestRunBytes;
  visit_summed_dtype(problem.dtype, [&](auto type) {
    constexpr Dtype kDtype = decltype(type)::kValue;
    launch(queue, reinterpret_cast<const void*>(runs ? &sum_runs<kDtype> : &sum_terms<kDtype>),
           {looping_grid(ceil_div(params.results, kThreads / team), queue.gpu, sm_limit), kThreads}, &params);
  });
}

const Registration kSumKernel(simple_kernel<SumProblem, launch_sum>("sum"));

}  // namespace
}  // namespace ridgeline::gpu
