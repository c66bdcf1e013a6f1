// The random number kernels. A thread samples a group of four values at a time, from a stream index that is a
// multiple of four.
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/common/sum/block_sum.cuh"
#include "backend/cuda/plan/random/gpu_plan.h"

namespace ridgeline::gpu {
namespace {

struct GpuArithmetic : ptx::BranchlessRoots {
  // Threefry's rotations and xors keep the integer unit busy. Multiplying by a 1 that the compiler cannot see
  // moves its additions to the multiply-add unit.
  RL_DEVICE static uint32_t add(uint32_t a, uint32_t b) { return a * gridDim.y + b; }
};

using Group = Samples<kSamplesPerThread, GpuArithmetic>;

// Without this bound, ptxas saves registers by recomputing the round keys in every iteration.
constexpr int kBlocksPerSm = 4;

struct AnyRecipe {
  static constexpr bool kOneRow = false;
  RL_DEVICE static Recipe of(const Stream& stream) { return stream.recipe; }
};

// The common case has kernels of its own: float32 normals in one contiguous row.
template <Generator kGenerator>
struct Float32Normals {
  static constexpr bool kOneRow = true;
  RL_HOST_DEVICE static Recipe of(const Stream& /*stream*/) {
    return {kGenerator, Distribution::kNormal, Dtype::kFloat32, Dtype::kFloat32};
  }
};

RL_DEVICE int64_t first_item() { return int64_t{blockIdx.x} * kRandomThreads + threadIdx.x; }
RL_DEVICE int64_t item_step() { return int64_t{gridDim.x} * kRandomThreads; }

// Returns the position of a group's first element within its row. For the first group it may be negative.
RL_DEVICE int64_t position_of(int64_t group, uint64_t row_start) {
  return group * kSamplesPerThread - static_cast<int>(row_start % kSamplesPerThread);
}

RL_DEVICE bool is_aligned(const std::byte* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (kSamplesPerThread * bytes - 1)) == 0;
}

// Calls `use(samples, group)` for this thread's share of the first `groups` groups, and returns its next
// item. `start` must be a multiple of the group size. Bounds checks and 64-bit arithmetic would add a fifth
// to this loop.
template <class Use>
RL_DEVICE int64_t take_whole_groups(Recipe recipe, const Stream& stream, WordPair key, uint64_t start,
                                    int64_t groups, Use&& use) {
  const auto count = static_cast<uint32_t>(smaller<int64_t>(groups, INT32_MAX));
  auto group = static_cast<uint32_t>(first_item());
#pragma unroll 1
  for (; group < count; group += static_cast<uint32_t>(item_step()))
    use(Group(recipe, stream, key, (start / kSamplesPerThread + group) * kSamplesPerThread), group);
  return group;
}

RL_DEVICE void store_whole(const Group& samples, int bytes, std::byte* address) {
  if (bytes == 4)
    return write_at(address, uint4{samples.word(0), samples.word(1), samples.word(2), samples.word(3)});
  write_at(address, uint2{__byte_perm(samples.word(0), samples.word(1), 0x5410),
                          __byte_perm(samples.word(2), samples.word(3), 0x5410)});
}

struct RandomParams {
  RandomProblem problem;
  int64_t groups;  // The number of groups in one contiguous row.
  int64_t items;
};

template <class Form>
__global__ void __launch_bounds__(kRandomThreads, kBlocksPerSm)
    sample(const __grid_constant__ RandomParams params) {
  const RandomProblem& problem = params.problem;
  const Recipe recipe = Form::of(problem.stream);
  const int bytes = recipe.bytes();
  const int64_t step = Form::kOneRow ? bytes : problem.step;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const WordPair key = problem.stream.current_key();
  const uint64_t start = problem.stream.current_start();
  __syncthreads();  // The result may overwrite the key.
  int64_t item = first_item();
  if (Form::kOneRow && start % kSamplesPerThread == 0 && is_aligned(problem.out, bytes)) {
    item = take_whole_groups(recipe, problem.stream, key, start, problem.length / kSamplesPerThread,
                             [&](const Group& samples, uint32_t group) {
                               store_whole(samples, bytes,
                                           problem.out + size_t{group} * kSamplesPerThread * bytes);
                             });
  }
  for (; item < params.items; item += item_step()) {
    int64_t group = item;
    BatchIndex row;
    if (!Form::kOneRow && item >= params.groups) {
      group = item % params.groups;
      row = problem.rows.at(item / params.groups);
    }
    const uint64_t row_start = start + problem.first_index(row);
    const int64_t position = position_of(group, row_start);
    const Group samples(recipe, problem.stream, key, row_start + position);
    std::byte* address = problem.row_address(row) + position * step;
    if (position >= 0 && position + kSamplesPerThread <= problem.length && step == bytes &&
        (bytes == 4 || bytes == 2) && is_aligned(address, bytes)) {
      store_whole(samples, bytes, address);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kSamplesPerThread; ++i) {
      if (position + i >= 0 && position + i < problem.length) samples.store(i, bytes, address + i * step);
    }
  }
}

struct SumParams {
  RandomSumProblem problem;
  int64_t groups;
  FixedSum* parts;
  int part_count;
};

RL_DEVICE FixedSum block_sum(const FixedSum& own) {
  return team_sum<kRandomThreads>(own, static_cast<int>(threadIdx.x), kRandomThreads, 1);
}

template <class Form>
__global__ void __launch_bounds__(kRandomThreads, kBlocksPerSm)
    sample_parts(const __grid_constant__ SumParams params) {
  const RandomSumProblem& problem = params.problem;
  const Recipe recipe = Form::of(problem.stream);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const WordPair key = problem.stream.current_key();
  const uint64_t start = problem.stream.current_start();
  FixedSum sum{};
  int64_t group = first_item();
  if (Form::kOneRow && start % kSamplesPerThread == 0) {
    group = take_whole_groups(recipe, problem.stream, key, start, problem.length / kSamplesPerThread,
                              [&](const Group& samples, uint32_t /*group*/) {
                                sum.add(samples, recipe.stored, 0, kSamplesPerThread);
                              });
  }
  for (; group < params.groups; group += item_step()) {
    const int64_t position = position_of(group, start);
    sum.add(Group(recipe, problem.stream, key, start + position), recipe.stored,
            position < 0 ? static_cast<int>(-position) : 0,
            static_cast<int>(smaller<int64_t>(problem.length - position, kSamplesPerThread)));
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) params.parts[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kRandomThreads) add_parts(const __grid_constant__ SumParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  FixedSum sum{};
  for (int i = static_cast<int>(threadIdx.x); i < params.part_count; i += kRandomThreads)
    sum += params.parts[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) sum.store(params.problem.out, params.problem.stream.recipe.stored);
}

template <class KernelOf>
const void* kernel_for(const Stream& stream, bool one_row, KernelOf&& kernel_of) {
  const void* kernel = reinterpret_cast<const void*>(kernel_of(AnyRecipe()));
  const auto prefer = [&](auto form) {
    if (one_row && stream.recipe == form.of(stream)) kernel = reinterpret_cast<const void*>(kernel_of(form));
  };
  prefer(Float32Normals<Generator::kThreefry>());
  prefer(Float32Normals<Generator::kThreefryLegacy>());
  prefer(Float32Normals<Generator::kPhilox>());
  return kernel;
}

void launch_random(const Queue& queue, const RandomProblem& problem, const GpuRandomPlan& plan) {
  const int64_t rows = problem.rows.outer * problem.rows.inner;
  const int64_t groups = max_sample_groups(problem.length);
  const RandomParams params{problem, groups, groups * rows};
  launch(queue,
         kernel_for(problem.stream, rows == 1 && problem.step == problem.stream.recipe.bytes(),
                    [](auto form) { return &sample<decltype(form)>; }),
         {static_cast<unsigned>(plan.blocks), kRandomThreads}, &params);
}

void launch_random_sum(const Queue& queue, const RandomSumProblem& problem, const GpuRandomPlan& plan,
                       std::byte* workspace) {
  const SumParams params{problem, max_sample_groups(problem.length), reinterpret_cast<FixedSum*>(workspace),
                         plan.blocks};
  launch(queue, kernel_for(problem.stream, true, [](auto form) { return &sample_parts<decltype(form)>; }),
         {static_cast<unsigned>(plan.blocks), kRandomThreads}, &params);
  launch(queue, reinterpret_cast<const void*>(&add_parts), {1, kRandomThreads}, &params);
}

const Registration kRandomKernel(
    planned_kernel<RandomProblem, GpuRandomPlan, plan_gpu_random, launch_random>("random"));
const Registration kRandomSumKernel(
    planned_kernel<RandomSumProblem, GpuRandomPlan, plan_gpu_random, launch_random_sum>("random"));

}  // namespace
}  // namespace ridgeline::gpu
