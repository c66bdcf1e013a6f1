// The entries of ridgeline/device.h.
#include "dispatch/c_call.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"
#include "ridgeline/device.h"

namespace ridgeline {
namespace {

template <class Use>
rl_status with_memory(std::string_view name, DLDevice given, Use&& use) noexcept {
  try {
    const Device device = device_from_dlpack({"the memory"}, given);
    use(required_memory(device), device.index);
    return RL_OK;
  } catch (const std::exception&) {
    return report_current_exception(name);
  }
}

void require(std::string_view name, const void* pointer) {
  if (pointer == nullptr) fail(Failure::kInvalidValue, name, " is null");
}

}  // namespace
}  // namespace ridgeline

using ridgeline::DeviceMemory;

rl_status rl_device_allocate(DLDevice device, size_t size, void** handle) {
  return ridgeline::with_memory("device_allocate", device, [&](const DeviceMemory& memory, int index) {
    ridgeline::require("handle", static_cast<const void*>(handle));
    *handle = memory.allocate(index, size);
  });
}

rl_status rl_device_free(DLDevice device, void* handle) {
  return ridgeline::with_memory("device_free", device, [&](const DeviceMemory& memory, int index) {
    if (handle != nullptr) memory.release(index, static_cast<std::byte*>(handle));
  });
}

rl_status rl_copy_to_device(DLDevice device, void* handle, const void* host, size_t size) {
  return ridgeline::with_memory("copy_to_device", device, [&](const DeviceMemory& memory, int index) {
    if (size > 0) ridgeline::require("host", host);
    memory.copy_to_device(index, static_cast<std::byte*>(handle), static_cast<const std::byte*>(host), size);
  });
}

rl_status rl_copy_to_host(DLDevice device, void* host, const void* handle, size_t size) {
  return ridgeline::with_memory("copy_to_host", device, [&](const DeviceMemory& memory, int index) {
    if (size > 0) ridgeline::require("host", host);
    memory.copy_to_host(index, static_cast<std::byte*>(host), static_cast<const std::byte*>(handle), size);
  });
}

rl_status rl_device_synchronize(DLDevice device) {
  return ridgeline::with_memory("device_synchronize", device,
                                [](const DeviceMemory& memory, int index) { memory.synchronize(index); });
}
