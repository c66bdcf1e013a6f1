// Decides whether an MLP is fused on a GPU, and lists the fused kernel's configurations.
#include "backend/cuda/plan/mlp/gpu_plan.h"

#include <algorithm>

#include "backend/cuda/plan/gemm/cost_model.h"
#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/vectors.h"
#include "core/error.h"

namespace ridgeline {
namespace {

constexpr std::string_view kFamily = "fused";
constexpr int64_t kLongestAxis = 1 << 30;

// These times are in microseconds, from an H100's.
constexpr double kLaunch = 2.5;
constexpr double kStep = 0.42;
constexpr double kStepColumn = 2.9e-3;
constexpr double kTileColumn = 1e-2;

bool suits(const MlpProblem& problem, const Gpu& gpu) {
  const Dtype dtype = problem.x.dtype;
  const auto moves = [&](const Matrix& matrix, int64_t rows, int64_t columns) {
    return matrix.dtype == dtype && columns % kVectorValues == 0 && tma_addressable(matrix, rows, columns);
  };
  return gpu.hopper && size_of(dtype) == 2 && !problem.activation.gated() &&
         std::max(problem.inputs, problem.outputs) <= kMlpWidths.back() &&
         std::max(problem.rows, problem.hidden) <= kLongestAxis &&
         moves(problem.x, problem.rows, problem.inputs) &&
         moves(problem.w1, problem.hidden, problem.inputs) &&
         moves(problem.w2, problem.outputs, problem.hidden) &&
         moves(problem.out, problem.rows, problem.outputs) && has_whole_vectors(problem.b1, dtype) &&
         has_whole_vectors(problem.b2, dtype) && has_whole_vectors(problem.residual, dtype);
}

// Returns the legal plans, the fastest first.
std::vector<GpuMlpPlan> plans_for(const MlpProblem& problem, const Gpu& gpu, const Options& options) {
  const int width = *std::ranges::lower_bound(kMlpWidths, std::max(problem.inputs, problem.outputs));
  const auto tiles = static_cast<int>(ceil_div(problem.rows, kMlpRows));
  const int sms = usable_sms(gpu, options.num_sms);
  std::vector<GpuMlpPlan> plans = {{width, 1, std::min(tiles, sms)}};
  if (const int pairs = std::min({ceil_div(tiles, 2), sms / 2, gpu.resident_clusters[2]});
      pairs > 0 && tiles > 1)
    plans.insert(tiles > sms && width == kMlpWidths.back() ? plans.begin() : plans.end(), {width, 2, pairs});
  return plans;
}

std::string name_of(const GpuMlpPlan& plan) {
  return concatenate(kFamily, ' ', kMlpRows, 'x', plan.width, plan.cluster_size > 1 ? " multicast" : "");
}

double fused_microseconds(const MlpProblem& problem, const GpuMlpPlan& plan) {
  const auto waves =
      static_cast<double>(ceil_div(problem.rows, kMlpRows * plan.cluster_size * plan.clusters));
  const auto steps = static_cast<double>(ceil_div(problem.hidden, kMlpAtom));
  return kLaunch + waves * (steps * (kStep + plan.width * kStepColumn) + plan.width * kTileColumn);
}

double unfused_microseconds(const MlpProblem& problem, const Gpu& gpu, const Options& options) {
  const Matrix hidden{placeholder_address(), problem.x.dtype, problem.hidden, 1};
  const GemmProblem first{.m = problem.rows,
                          .n = problem.hidden,
                          .k = problem.inputs,
                          .a = {problem.x},
                          .b = {problem.w1},
                          .out = hidden,
                          .epilogue = {.activation = problem.activation}};
  const GemmProblem second{.m = problem.rows,
                           .n = problem.outputs,
                           .k = problem.hidden,
                           .a = {hidden},
                           .b = {problem.w2},
                           .out = problem.out,
                           .epilogue = {.residual = problem.residual}};
  double total = 0;
  for (const GemmProblem* gemm : {&first, &second}) {
    const GpuGemmPlan plan = plan_gpu_gemm(*gemm, gpu, options);
    total += estimate_microseconds(plan.shape, plan.config, gpu);
  }
  return total;
}

}  // namespace

bool gpu_fuses(const MlpProblem& problem, const Gpu& gpu, const Options& options) {
  if (!suits(problem, gpu)) return false;
  if (!options.kernel.empty()) return options.kernel.starts_with(kFamily);
  return options.batch_invariant || fused_microseconds(problem, plans_for(problem, gpu, options)[0]) <
                                        unfused_microseconds(problem, gpu, options);
}

GpuMlpPlan plan_gpu_mlp(const MlpProblem& problem, const Gpu& gpu, const Options& options) {
  for (const GpuMlpPlan& plan : plans_for(problem, gpu, options)) {
    if (options.kernel.empty() || options.kernel == kFamily || options.kernel == name_of(plan)) return plan;
  }
  fail(Failure::kInvalidValue, "kernel '", options.kernel, "' cannot run this MLP");
}

std::vector<KernelEstimate> gpu_mlp_kernels(const MlpProblem& problem, const Gpu& gpu,
                                            const Options& options) {
  std::vector<KernelEstimate> kernels;
  for (const GpuMlpPlan& plan : plans_for(problem, gpu, options))
    kernels.push_back({name_of(plan), fused_microseconds(problem, plan)});
  return kernels;
}

}  // namespace ridgeline
