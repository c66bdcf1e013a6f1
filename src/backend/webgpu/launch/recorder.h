// What a problem's launch code works with. The same code runs once with no workspace, which only measures how
// much it needs, and then for each launch.
#pragma once

#include <algorithm>
#include <string_view>

#include "backend/plan.h"
#include "backend/webgpu/launch/view.h"
#include "backend/webgpu/runtime/gpu.h"
#include "core/arithmetic.h"

namespace ridgeline::webgpu {

class Recorder {
 public:
  enum class Mode : uint8_t { kMeasure, kLaunch };

  Recorder(Gpu& gpu, Mode mode, const Options& options, std::byte* workspace)
      : gpu_(gpu), mode_(mode), options_(options), workspace_(workspace) {}

  Gpu& gpu() const { return gpu_; }
  const Capabilities& capabilities() const { return gpu_.capabilities(); }
  const Options& options() const { return options_; }
  // For a forced kernel that itself launches a GEMM, which is then planned as usual.
  void unforce_kernel() { options_.kernel = {}; }
  bool launches() const { return mode_ == Mode::kLaunch; }

  // The longest span that can be bound at any alignment.
  int64_t most_bytes() const { return capabilities().binding_bytes - 512; }

  // A row-major array in the workspace. It lasts until the innermost Scope ends.
  View temporary(const char* name, Dtype dtype, const Extents& sizes) {
    const View view{name,
                    (launches() ? workspace_ + used_ : placeholder_address()),
                    dtype,
                    sizes,
                    {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}};
    used_ += round_up(static_cast<size_t>(view.count() * size_of(dtype)), kWorkspaceAlignment);
    peak_ = std::max(peak_, used_);
    return view;
  }
  size_t workspace_bytes() const { return peak_; }

  class Scope {
   public:
    explicit Scope(Recorder& recorder) : recorder_(recorder), used_(recorder.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { recorder_.used_ = used_; }

   private:
    Recorder& recorder_;
    size_t used_;
  };

 private:
  Gpu& gpu_;
  Mode mode_;
  Options options_;
  std::byte* workspace_;
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace ridgeline::webgpu
