#include "backend/webgpu/runtime/gpu.h"

#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// It is never destroyed, since arrays may be released during the process's exit.
struct State {
  std::mutex mutex;
  std::vector<Provider> offered;
  Gpu* gpu = nullptr;
  pid_t owner = 0;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

std::vector<Provider> candidates() {
  if (const char* path = std::getenv("RIDGELINE_WEBGPU_LIBRARY"); path != nullptr && *path != '\0')
    return {{path}};
  return state().offered;
}

// The driver's threads must not be running a kernel while the process unloads the driver.
void finish_at_exit() {
  try {
    if (const std::unique_lock lock(state().mutex, std::try_to_lock); lock && state().owner == getpid())
      state().gpu->queue.finish();
  } catch (const Exception&) {  // NOLINT(bugprone-empty-catch): a lost device has nothing to finish.
  }
}

Gpu* open() {
  std::string reasons;
  for (const Provider& provider : candidates()) {
    try {
      return new Gpu(provider);
    } catch (const Exception& error) {
      if (error.failure() != Failure::kUnsupportedDevice) throw;
      reasons += concatenate(reasons.empty() ? "" : "; ", error.what());
    }
  }
  if (reasons.empty()) {
    fail(Failure::kUnsupportedDevice, "there is no WebGPU library: pip install 'ridgeline[webgpu]', or set ",
         "RIDGELINE_WEBGPU_LIBRARY to the path of Dawn or wgpu-native");
  }
  fail(Failure::kUnsupportedDevice, "there is no WebGPU device (", reasons,
       "). On Linux it needs a Vulkan driver: your GPU's, or Mesa's lavapipe for the CPU");
}

}  // namespace

void offer(const Provider& provider) {
  const std::scoped_lock lock(state().mutex);
  state().offered.push_back(provider);
}

void lose_device() {
  const LockedGpu gpu;
  gpu->queue.finish();
  gpu->connection.api().DeviceDestroy(gpu->connection.device());
  // wgpu-native does not call back for this.
  gpu->connection.record_failure("was lost", "it was destroyed");
}

LockedGpu::LockedGpu(int index) : lock_(state().mutex) {
  if (index != 0) fail(Failure::kUnsupportedDevice, "there is no device webgpu:", index, ", only webgpu:0");
  if (state().gpu == nullptr) {
    state().gpu = open();
    state().owner = getpid();
    std::atexit(finish_at_exit);
  }
  if (state().owner != getpid())
    fail(Failure::kDevice, "the WebGPU device cannot be used after a fork; start processes with 'spawn'");
  gpu_ = state().gpu;
}

}  // namespace ridgeline::webgpu
