// Stages a GEMM's operands in the workspace where needed, and picks the Hopper, portable or fallback kernel.
#include "backend/cuda/gemm.h"

#include <utility>
#include <variant>

#include "backend/cuda/common/gemm/fallback.h"
#include "backend/cuda/common/gemm/gather_rows.h"
#include "backend/cuda/common/gemm/repack.h"
#include "backend/cuda/common/gemm/stage_scales.h"
#include "backend/cuda/common/quantize/dequantize.h"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/sm80/gemm/launch.h"
#include "backend/cuda/sm90/gemm/launch.h"
#include "backend/cuda/sm90/strips/launch.h"

namespace ridgeline::gpu {

void launch_gemm(const Queue& queue, const GemmProblem& problem, const GpuGemmPlan& plan,
                 std::byte* workspace) {
  if (!plan.tensor_cores) return launch_fallback(queue, problem, plan.shape.sm_limit);
  if (plan.workspace_bytes == 0 && !plan.portable) return launch_hopper_gemm(queue, problem, plan);

  GemmProblem staged = problem;
  if (plan.stages_scales) {
    const StagedScales scales = staged_scales(problem, plan.shape);
    staged = launch_stage_scales(queue, problem, scales, workspace, plan.shape.sm_limit);
    workspace += scales.scale_bytes + scales.zero_bytes;
  }
  const auto stage = [&](Operand& operand, const StagedShape& shape, Staging staging) {
    if (staging == Staging::kInPlace) return;
    const int64_t rows = shape.rows;
    Repacked copy = staged_layout(operand, staging, shape);
    copy.matrix.data = std::exchange(workspace, workspace + copy.bytes);
    if (staging == Staging::kRepack) {
      launch_repack(queue, operand.values, copy, rows, problem.k, plan.shape.sm_limit);
    } else {
      launch_dequantize(
          queue, {{rows, problem.k, copy.batch_sizes, copy.matrix, applied_in_staging(operand, staging)}},
          plan.shape.sm_limit);
    }
    operand = left_to_the_kernel(operand, staging);
    operand.values = copy.matrix;
  };
  stage(staged.a, staged_a_shape(problem, plan), plan.a_staging);
  stage(staged.b, staged_b_shape(problem, plan.shape), plan.b_staging);
  if (problem.gated()) stage(staged.b_up, staged_b_shape(problem, plan.shape), plan.b_staging);
  if (plan.portable) return portable::launch_gemm(queue, staged, nullptr, plan, workspace);
  if (plan.shape.rows == RowSource::kCopied) {
    Matrix copy = ordered_rows_layout(problem, plan.shape).matrix;
    copy.data = workspace;
    launch_gather_rows(queue, staged, copy, plan.shape.sm_limit);
    staged.a.values = copy;
  }
  staged.groups.pdl_safe = true;
  staged.b.pdl_safe = plan.b_staging == Staging::kInPlace;
  launch_hopper_gemm(queue, staged, plan);
}

void launch_implicit_gemm(const Queue& queue, const GemmProblem& problem, const Windows& windows,
                          const GpuGemmPlan& plan, std::byte* workspace) {
  if (plan.portable) return portable::launch_gemm(queue, problem, &windows, plan, workspace);
  launch_hopper_implicit_gemm(queue, problem, windows, plan);
}

namespace {

// The kernel for a few rows is no tile, and takes no workspace.
using AnyPlan = std::variant<GpuGemmPlan, StripPlan>;

Plan plan_any_gemm(const GemmProblem& problem, const Gpu& gpu, const Options& options) {
  if (const auto strips = few_rows_plan({problem}, gpu, options)) return Plan(AnyPlan(*strips));
  const GpuGemmPlan plan = plan_gpu_gemm(problem, gpu, options);
  return Plan(AnyPlan(plan), plan.workspace_bytes);
}

void launch_any_gemm(const Queue& queue, const GemmProblem& problem, const Plan& planned,
                     std::byte* workspace) {
  const auto plan = planned.choice<AnyPlan>();
  if (const auto* strips = std::get_if<StripPlan>(&plan)) return launch_few_rows(queue, {problem}, *strips);
  launch_gemm(queue, problem, std::get<GpuGemmPlan>(plan), workspace);
}

std::vector<KernelEstimate> any_gemm_kernels(const GemmProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  std::vector<KernelEstimate> kernels = gpu_gemm_kernels(problem, gpu, options);
  if (few_rows_plan({problem}, gpu, options))
    kernels.insert(kernels.begin(), {std::string(kFewRowsName), kernels[0].microseconds});
  return kernels;
}

const Registration kGemmKernel(Implementation<GemmProblem>{
    {}, any_gemm_kernels, plan_any_gemm, launch_any_gemm});

}  // namespace
}  // namespace ridgeline::gpu
