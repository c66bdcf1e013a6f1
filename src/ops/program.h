// A checked call, as planned problems that are ready to launch.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/schema.h"
#include "plan/backend.h"

namespace ridgeline {

// Null if this build has none for that kind of device.
const Backend* backend_for(DeviceKind kind);

class Program {
 public:
  Program(Device device, const Options& options);

  template <class Kind>
  void add(const Kind& problem) {
    const Step& step = steps_.emplace_back(problem, *this);
    workspace_bytes_ = std::max(workspace_bytes_, step.plan.workspace_bytes());
  }

  // The workspace may have any alignment. Problems run one after another, so they share it.
  size_t workspace_bytes() const {
    return workspace_bytes_ == 0 ? 0 : workspace_bytes_ + kWorkspaceAlignment;
  }
  void launch(void* stream, void* workspace) const;

  // The candidates for the first problem, the planned one first.
  std::vector<KernelEstimate> kernels() const;

 private:
  // Built in place, since a problem is most of a kilobyte.
  struct Step {
    template <class Kind>
    Step(const Kind& given, const Program& program)
        : problem(given), plan(program.backend_->plan(problem, program.device_.index, program.options_)) {}

    Problem problem;
    Plan plan;
  };

  const Backend* backend_;
  Device device_;
  Options options_;
  std::vector<Step> steps_;
  size_t workspace_bytes_ = 0;
};

// Everything that can be checked without addresses. `out` may be absent.
ResultSpec check_shapes(const Operation& operation, const Arguments& arguments);

// Null pointers, alignment, and whether `out` can be written without harm to itself or to an input.
void check_memory(const Operation& operation, const Arguments& arguments);

// The arguments, `out` included, must have passed check_shapes. Writes nothing.
Program make_program(const Operation& operation, const Arguments& arguments, const Options& options);

}  // namespace ridgeline
