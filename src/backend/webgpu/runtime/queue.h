// Records dispatches, and submits them in batches, since a submission costs as much as ten dispatches.
#pragma once

#include <span>
#include <vector>

#include "backend/webgpu/runtime/connection.h"

namespace ridgeline::webgpu {

struct Binding {
  WGPUBuffer buffer;
  uint64_t offset;
  uint64_t size;
  bool writable;
};

// Binding 0 is the uniform buffer of its parameters, and the storage buffers follow.
struct Pipeline {
  WGPUComputePipeline handle = nullptr;
  WGPUBindGroupLayout layout = nullptr;
};

// A dispatch is a 2-D grid of this width, since one axis holds at most 65,535 workgroups.
inline constexpr int64_t kGridWidth = 32768;

class Queue {
 public:
  explicit Queue(const Connection& connection);

  // Throws with the compiler's message. Only `writable` is read from the bindings.
  Pipeline compile(std::string_view label, std::string_view source, std::span<const Binding> bindings) const;

  void dispatch(const Pipeline& pipeline, std::span<const Binding> bindings, std::span<const uint32_t> params,
                int64_t workgroups);
  void copy(WGPUBuffer from, uint64_t from_offset, WGPUBuffer to, uint64_t to_offset, uint64_t bytes);

  void submit();
  // Submits, and waits until the device has done everything.
  void finish();

 private:
  WGPUCommandEncoder encoder();
  void end_pass();

  const Connection& connection_;
  const Library& api_;
  WGPUBuffer params_buffer_;
  std::vector<uint32_t> params_;  // Those of the dispatches that have not been submitted.
  WGPUCommandEncoder encoder_ = nullptr;
  WGPUComputePassEncoder pass_ = nullptr;
  int dispatches_ = 0;
};

}  // namespace ridgeline::webgpu
