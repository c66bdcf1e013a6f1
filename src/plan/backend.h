// The seam between operations and the hardware: a back end plans a problem, then launches it.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "core/tensor.h"
#include "plan/attention/problem.h"
#include "plan/conv/problem.h"
#include "plan/fill/problem.h"
#include "plan/gemm/problem.h"
#include "plan/mlp/problem.h"
#include "plan/moe/problem.h"
#include "plan/norm/problem.h"
#include "plan/options.h"
#include "plan/quantize/problem.h"
#include "plan/random/problem.h"
#include "plan/sum/problem.h"

namespace ridgeline {

using Problem =
    std::variant<GemmProblem, FillProblem, QuantizeProblem, DequantizeProblem, RouteProblem, CombineProblem,
                 NarrowProblem, AttentionProblem, BoundsProblem, ConvProblem, TransformProblem,
                 RowNormProblem, GroupNormProblem, MlpProblem, DrawProblem, DrawnSumProblem, SumProblem>;

inline bool has_choice_of_kernels(const Problem& problem) {
  return std::holds_alternative<GemmProblem>(problem) || std::holds_alternative<AttentionProblem>(problem) ||
         std::holds_alternative<ConvProblem>(problem) || std::holds_alternative<MlpProblem>(problem) ||
         std::holds_alternative<DrawProblem>(problem) || std::holds_alternative<DrawnSumProblem>(problem) ||
         std::holds_alternative<SumProblem>(problem);
}

// For std::visit, from one function for each kind of problem.
template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};
template <class... Functions>
Overloaded(Functions...) -> Overloaded<Functions...>;

inline constexpr size_t kWorkspaceAlignment = 256;

// Planning looks only at whether an address is null, and at its remainder by this.
inline constexpr int kPlannedAlignment = 16;

// For an array that has no memory yet.
inline std::byte* placeholder_address() {
  alignas(kWorkspaceAlignment) static constinit std::byte placeholder{};
  return &placeholder;
}

// A back end's decision about one problem. Only that back end reads the choice.
class Plan {
 public:
  template <class Choice>
  explicit Plan(const Choice& choice, size_t workspace_bytes = 0) : workspace_bytes_(workspace_bytes) {
    static_assert(std::is_trivially_copyable_v<Choice> && sizeof(Choice) <= sizeof(choice_));
    std::memcpy(choice_.data(), &choice, sizeof(Choice));
  }

  template <class Choice>
  Choice choice() const {
    Choice choice;
    std::memcpy(&choice, choice_.data(), sizeof(Choice));
    return choice;
  }
  size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  std::array<std::byte, 160> choice_;
  size_t workspace_bytes_;
};

struct KernelEstimate {
  std::string name;
  double microseconds = 0;  // 0 where the back end has no cost model.
};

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
