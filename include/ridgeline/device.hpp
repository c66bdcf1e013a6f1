// Memory on a WebGPU device, for C++. device.h says what each call promises.
#pragma once

#include <utility>

#include "ridgeline/device.h"
#include "ridgeline/ridgeline.hpp"

namespace ridgeline {

inline constexpr DLDevice kWebGpu{kDLWebGPU, 0};

// Owns an allocation.
class DeviceBuffer {
 public:
  DeviceBuffer(DLDevice device, size_t size) : device_(device) {
    detail::throw_unless_ok(rl_device_allocate(device, size, &handle_));
  }
  DeviceBuffer(DeviceBuffer&& other) noexcept
      : device_(other.device_), handle_(std::exchange(other.handle_, nullptr)) {}
  DeviceBuffer& operator=(DeviceBuffer&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~DeviceBuffer() { rl_device_free(device_, handle_); }

  void* handle() const { return handle_; }
  void copy_from(const void* host, size_t size) const {
    detail::throw_unless_ok(rl_copy_to_device(device_, handle_, host, size));
  }
  void copy_to(void* host, size_t size) const {
    detail::throw_unless_ok(rl_copy_to_host(device_, host, handle_, size));
  }

 private:
  DLDevice device_;
  void* handle_ = nullptr;
};

inline void synchronize(DLDevice device) { detail::throw_unless_ok(rl_device_synchronize(device)); }

}  // namespace ridgeline
