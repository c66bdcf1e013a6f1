// The seam between operations and the hardware: a back end plans a problem, then launches it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "backend/plan.h"
#include "core/tensor.h"
#include "problem/problem.h"

namespace ridgeline {

struct DeviceDescription {
  Device device;
  std::string name;
  std::string architecture;
  std::string path;    // Of a GPU: whether it runs the "hopper" or the "portable" kernels.
  int processors = 0;  // SMs, or CPU threads.
  int64_t cache_bytes = 0;
  double bytes_per_second = 0;  // The memory's nominal rate; 0 if unknown.
  std::string unusable_because;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::vector<DeviceDescription> devices() const = 0;

  // Every kernel that can run the problem, the planned one first.
  virtual std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                              const Options& options) const = 0;

  // Depends only on the options, shapes, strides and alignment, so it can be used again; reads no data.
  virtual Plan plan(const Problem& problem, int device, const Options& options) const = 0;

  // Whether the product should be given `out_scales`, as this one is. Otherwise a later problem quantises.
  virtual bool quantizes_result(const GemmProblem& /*problem*/, int /*device*/,
                                const Options& /*options*/) const {
    return false;
  }

  // Whether it should be given this problem. Otherwise it gets two products.
  virtual bool fuses(const MlpProblem& /*problem*/, int /*device*/, const Options& /*options*/) const {
    return false;
  }

  // Whether indices out of range raise an error. Otherwise they are clamped or passed over.
  virtual bool checks_indices() const { return false; }

  // The workspace is aligned to kWorkspaceAlignment and holds garbage.
  virtual void launch(const Problem& problem, const Plan& plan, int device, void* stream,
                      std::byte* workspace) const = 0;
};

}  // namespace ridgeline
