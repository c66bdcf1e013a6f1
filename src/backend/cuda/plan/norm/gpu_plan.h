// How a GPU divides a norm among its threads.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/cuda/plan/gpu.h"
#include "backend/cuda/plan/vectors.h"
#include "problem/norm/problem.h"

namespace ridgeline {

// A thread holds at most this many vectors. Diffusion models' widths are multiples of 5.
inline constexpr int kHeldVectors = 5;
inline constexpr int kLargestRowTeam = 512;
inline constexpr int kLargestShortRowTeam = 32;
inline constexpr int kGroupNormThreads = 256;
inline constexpr int kMostStripGroups = 32;
inline constexpr int kHoldingThreads = 512;
inline constexpr int kMostHeldBytes = 192 << 10;

// The type that a kernel which holds rows loads the weight and the bias in.
inline Dtype dtype_of_factors(const RowNormProblem& problem) {
  if (!problem.weight.present()) return problem.x.dtype;
  return problem.x.dtype == Dtype::kFloat32 || problem.weight.dtype == problem.x.dtype ? problem.weight.dtype
                                                                                       : Dtype::kFloat32;
}

inline bool is_plain_norm(const RowNormProblem& problem) {
  return size_of(problem.x.dtype) == 2 && problem.weight.present() &&
         problem.weight.dtype == problem.x.dtype && problem.out.dtype == problem.x.dtype &&
         !problem.residual.present();
}

// Whether it is a modulation, whose kernel has no code for any other feature.
inline bool is_modulation(const RowNormProblem& problem) {
  return size_of(problem.x.dtype) == 2 && problem.weight.present() && !problem.residual.present() &&
         problem.activation.kind == ActivationKind::kNone &&
         (problem.out.dtype == problem.x.dtype || problem.scales_whole_rows);
}

struct GpuRowNormPlan {
  // This many threads hold a row in their registers. It is 0 for the kernel that takes any row and reads it
  // again.
  int team = 0;
  int sm_limit = 0;
  bool short_rows = false;  // Whether is_plain_norm holds and the team is at most a warp.

  std::string_view name() const { return short_rows ? "short rows" : team > 0 ? "held rows" : "any rows"; }
};

// A block takes a slice of an image's pixels, in a strip of whole groups. Several slices exchange their
// Moments within a cluster, or a first launch leaves them in the workspace, as [image][group][slice].
struct GpuGroupNormPlan {
  // Whether vectors lie along the channels. Otherwise they lie along the pixels, and a strip is one group.
  bool channels_last = false;
  bool clustered = false;
  int strip_groups = 1;
  int slices = 1;
  int64_t slice_pixels = 0;
  int threads = kGroupNormThreads;
  int held_bytes = 0;  // The shared memory that holds the slice. With none, x is read twice.
  int sm_limit = 0;
  size_t workspace_bytes = 0;

  std::string_view name() const {
    if (held_bytes > 0) return "held strips";
    return channels_last ? "channel strips" : "planes";
  }
};

GpuRowNormPlan plan_gpu_norm(const RowNormProblem& problem, const Gpu& gpu, const Options& options);
GpuGroupNormPlan plan_gpu_norm(const GroupNormProblem& problem, const Gpu& gpu, const Options& options);

inline bool gpu_fuses(const RowNormProblem& problem, const Gpu& gpu, const Options& options) {
  return is_modulation(problem) && plan_gpu_norm(problem, gpu, options).team > 0;
}

// A norm has no choice of kernels, so this lists only the planned one.
template <class NormProblem>
std::vector<KernelEstimate> gpu_norm_kernels(const NormProblem& problem, const Gpu& gpu,
                                             const Options& options) {
  return {{std::string(plan_gpu_norm(problem, gpu, options).name())}};
}

}  // namespace ridgeline
