// The seam between operations and the hardware: a back end plans a problem, then launches it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "backend/plan.h"
#include "core/symbolic_size.h"
#include "problem/problem.h"

namespace ridgeline {

struct DeviceDescription {
  Device device;
  std::string name;
  std::string architecture;
  std::string path;    // Of a GPU: which family of kernels it runs, such as "hopper" or "portable".
  int processors = 0;  // SMs, or CPU threads.
  int64_t cache_bytes = 0;
  double bytes_per_second = 0;  // The memory's nominal rate; 0 if unknown.
  std::string unusable_because;
};

// How a back end reads weights fastest.
struct PreparedLayout {
  int row_alignment;  // In bytes, for the start of each row of K values.
  // 3x3 filters also get their Winograd transform, if they have at least so many filters and channels.
  int64_t least_winograd_channels;
  // Whether scales and zero points should lie in aligned lines: along N for integers, and along K for MXFP4.
  bool aligns_scales = false;
};

// The dense array that holds a weight's Winograd transform.
struct TransformedFilters {
  Sizes shape;
  Dtype dtype;
};

// The memory of a device that no framework allocates on. Copies and launches run in the order of their calls.
class DeviceMemory {
 public:
  virtual std::byte* allocate(int device, size_t bytes) const = 0;
  // It may be called while launches that use the memory are still queued.
  virtual void release(int device, std::byte* address) const = 0;
  // `to` is the start of an allocation. The host's memory may be reused as soon as this returns.
  virtual void copy_to_device(int device, std::byte* to, const std::byte* from, size_t bytes) const = 0;
  // These two wait for all that was queued.
  virtual void copy_to_host(int device, std::byte* to, const std::byte* from, size_t bytes) const = 0;
  virtual void synchronize(int device) const = 0;

 protected:
  ~DeviceMemory() = default;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::vector<DeviceDescription> devices() const = 0;

  // Whether a call may have such an array, and whether there is a kernel for a problem. The functions below
  // are given only problems that are supported.
  virtual bool supports(const Tensor& /*tensor*/) const { return true; }
  virtual bool supports(const Problem& problem) const = 0;

  // Null where the caller's framework allocates.
  virtual const DeviceMemory* memory() const { return nullptr; }

  // Every kernel that can run the problem, the planned one first.
  virtual std::vector<KernelEstimate> kernels(const Problem& problem, int device,
                                              const Options& options) const = 0;

  // A plan depends only on the options, shapes, strides and alignment, so that it can be cached.
  virtual Plan plan(const Problem& problem, int device, const Options& options) const = 0;

  // Whether the back end can quantise this GEMM's result into its `out_scales`. Otherwise a later problem
  // does.
  virtual bool quantizes_result(const GemmProblem& /*problem*/, int /*device*/,
                                const Options& /*options*/) const {
    return false;
  }

  // Whether the back end should run a problem that the operation could also give it in parts:
  //
  //   MlpProblem             two GEMMs
  //   FewSlotsProblem        any routing, grouped GEMMs, and their weighted sum
  //   NormalizedGemmProblem  a norm and a GEMM
  //   DecodeProblem          a rotation and attention
  //   AttentionProblem       with q and k in FP8: their dequantising, and attention
  //   GemmProblem            with a scale: a GEMM into fp32, and a pass over its rows
  //   ConvProblem            with a scale: a pass over the filters, and a convolution
  //   RowNormProblem         with one FP8 scale a row: a norm into fp32, and its quantising
  //   RopeProblem            with a norm over each token: that norm in fp32, and the rotation
  virtual bool fuses(const Problem& /*problem*/, int /*device*/, const Options& /*options*/) const {
    return false;
  }

  virtual PreparedLayout prepared_layout() const = 0;

  // Empty if the back end has no Winograd convolution for this dtype.
  virtual std::optional<TransformedFilters> transformed_filters(Size filters, Size channels,
                                                                Dtype dtype) const = 0;

  // Whether indices out of range raise an error. Otherwise they are clamped or passed over.
  virtual bool checks_indices() const { return false; }

  // The workspace is aligned to kWorkspaceAlignment and holds garbage.
  virtual void launch(const Problem& problem, const Plan& plan, int device, void* stream,
                      std::byte* workspace) const = 0;
};

}  // namespace ridgeline
