// A checked call, as planned problems that are ready to launch.
#pragma once

#include <algorithm>
#include <vector>

#include "backend/backend.h"
#include "dispatch/quantized.h"
#include "dispatch/schema.h"

namespace ridgeline {

// Returns null if this build has no back end for that kind of device.
const Backend* backend_for(DeviceKind kind);

// Throws if this build has no back end for the device.
const Backend& required_backend(Device device);

// Throws unless ridgeline itself allocates on the device.
const DeviceMemory& required_memory(Device device);

// Where the temporaries start in a workspace of any alignment.
std::byte* aligned_workspace(void* workspace);

class Program {
 public:
  // The arguments must have passed check_shapes, must hold every result, and must outlive the program.
  // Constructing it writes to no array.
  Program(const Arguments& arguments, const Options& options) : Program(arguments, options, nullptr) {}

  template <class Kind>
  void add(const Kind& problem) {
    const Step& step = steps_.emplace_back(problem, *this);
    scratch_bytes_ = std::max(scratch_bytes_, step.plan.workspace_bytes());
  }

  bool quantizes_result(const GemmProblem& problem) const {
    return backend_->quantizes_result(problem, device_.index, options_);
  }

  template <class Kind>
  bool fuses(const Kind& problem) const {
    return backend_->fuses(problem, device_.index, options_);
  }

  bool checks_indices() const { return backend_->checks_indices(); }

  // Dense arrays in the workspace, through which one problem hands its result to a later one.
  Tensor temporary(const Dims& shape, Dtype dtype);
  Tensor temporary(const Dims& shape, const QuantizedSpec& spec, Quantized& parts);

  // The workspace may have any alignment. Problems run one after another, so they share their scratch.
  size_t workspace_bytes() const {
    const size_t bytes = temporary_bytes_ + scratch_bytes_;
    return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
  }
  void launch(void* stream, void* workspace) const;

  // The kernels that can run the call's main problem, with the planned one first.
  std::vector<KernelEstimate> kernels() const;

 private:
  friend class CachedProgram;

  Program(const Arguments& arguments, const Options& options, std::byte* temporaries);
  // Problems hold addresses, and those of the temporaries are known only once there is a workspace.
  Program placed_in(void* workspace) const { return {arguments_, options_, aligned_workspace(workspace)}; }
  Plan plan(const Problem& problem) const;
  void launch_steps(void* stream, std::byte* scratch) const;

  // A step is constructed in place, since a problem is most of a kilobyte.
  struct Step {
    template <class Kind>
    Step(const Kind& given, const Program& program) : problem(given), plan(program.plan(problem)) {}

    Problem problem;
    Plan plan;
  };

  const Arguments& arguments_;
  Device device_;
  const Backend* backend_;
  Options options_;
  std::vector<Step> steps_;
  std::byte* temporaries_;  // Null until there is a workspace.
  size_t temporary_bytes_ = 0;
  size_t scratch_bytes_ = 0;
};

}  // namespace ridgeline
