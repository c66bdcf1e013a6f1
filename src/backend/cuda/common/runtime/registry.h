// How a GPU kernel tells the back end which kind of problem it runs.
#pragma once

#include <string_view>
#include <type_traits>
#include <vector>

#include "backend/cuda/common/runtime/launch.h"
#include "backend/plan.h"

namespace ridgeline::gpu {

template <class Kind>
struct Implementation {
  using ListKernels = std::vector<KernelEstimate> (*)(const Kind&, const Gpu&, const Options&);

  // The only kernel's name, or else a function that lists the candidates, the planned one first.
  std::string_view name;
  ListKernels kernels = nullptr;
  Plan (*plan)(const Kind&, const Gpu&, const Options&) = nullptr;
  void (*launch)(const Queue&, const Kind&, const Plan&, std::byte* workspace) = nullptr;
};

// Empty for a kind of problem that the back end does not support.
template <class Kind>
inline constinit Implementation<Kind> implementation_of;

// A kernel's file defines one of these as a global constant.
template <class Kind>
struct Registration {
  explicit Registration(const Implementation<Kind>& implementation) noexcept {
    implementation_of<Kind> = implementation;
  }
};

// For a kernel whose whole plan is the number of SMs that it may use.
template <class Kind, void (*kLaunch)(const Queue&, const Kind&, int sm_limit)>
Implementation<Kind> simple_kernel(std::string_view name) noexcept {
  return {.name = name,
          .plan = [](const Kind& /*problem*/, const Gpu& gpu,
                     const Options& options) { return Plan(usable_sms(gpu, options.num_sms)); },
          .launch = [](const Queue& queue, const Kind& problem, const Plan& plan,
                       std::byte* /*workspace*/) { kLaunch(queue, problem, plan.choice<int>()); }};
}

// For a kernel with a plan of its own. If kLaunch takes a workspace, the plan has `workspace_bytes`.
template <class Kind, class Choice, Choice (*kPlan)(const Kind&, const Gpu&, const Options&), auto kLaunch>
Implementation<Kind> planned_kernel(std::string_view name,
                                    typename Implementation<Kind>::ListKernels kernels = nullptr) noexcept {
  constexpr bool kHasWorkspace = std::is_invocable_v<decltype(kLaunch), Queue, Kind, Choice, std::byte*>;
  const auto plan = [](const Kind& problem, const Gpu& gpu, const Options& options) {
    const Choice choice = kPlan(problem, gpu, options);
    if constexpr (kHasWorkspace) {
      return Plan(choice, choice.workspace_bytes);
    } else {
      return Plan(choice);
    }
  };
  const auto launch = [](const Queue& queue, const Kind& problem, const Plan& planned,
                         [[maybe_unused]] std::byte* workspace) {
    if constexpr (kHasWorkspace) {
      kLaunch(queue, problem, planned.choice<Choice>(), workspace);
    } else {
      kLaunch(queue, problem, planned.choice<Choice>());
    }
  };
  return {name, kernels, plan, launch};
}

}  // namespace ridgeline::gpu
