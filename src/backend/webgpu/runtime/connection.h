// An open WebGPU device: what it can do, how to wait for it, and its errors.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "backend/webgpu/runtime/library.h"

namespace ridgeline::webgpu {

// The shape of a subgroup matrix multiplication with fp32 accumulators.
struct MatrixShape {
  bool half_operands = true;  // Otherwise they are fp32, as on Apple's GPUs.
  int m = 0;
  int n = 0;
  int k = 0;
  int subgroup_size = 0;

  // How many operand values fill 16 bytes, the unit in which they move to workgroup memory.
  int chunk() const { return half_operands ? 8 : 4; }
};

struct Capabilities {
  std::string name;
  std::string api;  // Such as "Metal".
  // WebGPU does not report the number of shader cores, so this is a guess from the kind of adapter.
  int cores = 0;
  bool is_software = false;
  int64_t binding_bytes = 0;
  int64_t buffer_bytes = 0;
  bool host_pointers = false;
  std::optional<MatrixShape> matrix;
};

class Connection {
 public:
  // Throws if the implementation cannot be loaded, or finds no adapter.
  explicit Connection(const Provider& provider);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() = default;

  const Library& api() const { return api_; }
  WGPUDevice device() const { return device_; }
  WGPUQueue queue() const { return queue_; }
  const Capabilities& capabilities() const { return capabilities_; }

  // Blocks until the future's callback has set `done`.
  void wait(WGPUFuture future, const bool& done) const;
  void process_events() const { api_.InstanceProcessEvents(instance_); }

  // Runs WebGPU calls that may fail without harm to the device. Returns the error's text, or "".
  std::string error_of(const std::function<void()>& calls) const;

  // Throws if the device has been lost, or has reported an error, after which its results cannot be trusted.
  void check() const;
  void record_failure(std::string_view what, std::string_view message);

 private:
  WGPUAdapter request_adapter();
  void describe(WGPUAdapter adapter);
  void request_device(WGPUAdapter adapter);

  Library api_;
  WGPUInstance instance_ = nullptr;
  WGPUDevice device_ = nullptr;
  WGPUQueue queue_ = nullptr;
  WGPULimits limits_{};
  Capabilities capabilities_;
  mutable std::mutex failure_mutex_;  // Callbacks may come from the implementation's threads.
  std::string failure_;
};

}  // namespace ridgeline::webgpu
