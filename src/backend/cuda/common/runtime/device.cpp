// Queries and caches the properties of GPUs.
#include "backend/cuda/common/runtime/device.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "backend/cuda/common/runtime/cluster_probe.h"
#include "backend/cuda/common/runtime/driver.h"
#include "core/error.h"

namespace ridgeline::gpu {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

bool forces_portable_path() {
  const char* setting = std::getenv("RIDGELINE_CUDA_PATH");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view path = setting != nullptr && *setting != 0 ? setting : "auto";
  if (path != "auto" && path != "portable")
    fail(Failure::kInvalidValue, "RIDGELINE_CUDA_PATH is '", path, "', but must be 'auto' or 'portable'");
  return path == "portable";
}

DeviceDescription describe(int device) {
  static const bool forced = forces_portable_path();
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, device), "querying the GPU");
  // Memory makes two transfers a clock. The clock is given in kHz, and the bus width in bits.
  const double bytes_per_second =
      2e3 * attribute(cudaDevAttrMemoryClockRate, device) * card.memoryBusWidth / 8;
  return {.device = {DeviceKind::kCuda, device},
          .name = card.name,
          .architecture = concatenate("sm_", card.major, card.minor),
          .path = !forced && card.major == 9 ? "hopper" : "portable",
          .processors = card.multiProcessorCount,
          .cache_bytes = card.l2CacheSize,
          .bytes_per_second = bytes_per_second,
          .unusable_because = card.major < 8 ? "ridgeline needs an Ampere (sm_80) or later GPU" : ""};
}

Gpu query(int device) {
  const DeviceDescription description = describe(device);
  if (!description.unusable_because.empty()) {
    fail(Failure::kUnsupportedDevice, description.device, " is ", description.architecture, "; ",
         description.unusable_because);
  }
  Gpu gpu{.hopper = description.path == "hopper",
          .sm_count = description.processors,
          .l2_bytes = description.cache_bytes,
          .bytes_per_second = description.bytes_per_second};
  gpu.resident_clusters[1] = gpu.sm_count;
  if (gpu.hopper) {
    const DeviceScope scope(device);
    for (int size = 2; size <= kMaxClusterSize; ++size)
      gpu.resident_clusters[size] = count_resident_clusters(size);
  }
  return gpu;
}

}  // namespace

std::vector<DeviceDescription> describe_devices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int version = 0;  // It stays 0 if there is no driver at all.
    cudaDriverGetVersion(&version);
    if (status != cudaErrorInsufficientDriver || version == 0) return {};
    return {
        {.device = {DeviceKind::kCuda, 0},
         .name = "NVIDIA GPU",
         .unusable_because = concatenate("its driver is for CUDA ", version / 1000, '.', version % 1000 / 10,
                                         ", and this build needs ", CUDART_VERSION / 1000, " or later")}};
  }
  std::vector<DeviceDescription> devices;
  devices.reserve(count);
  for (int device = 0; device < count; ++device) devices.push_back(describe(device));
  return devices;
}

const Gpu& properties(int device) {
  static std::array<Gpu, kMaxDevices> known;
  static std::array<std::atomic<bool>, kMaxDevices> ready;
  static std::mutex mutex;
  if (device < 0 || device >= kMaxDevices)
    fail(Failure::kUnsupportedDevice, "there is no device cuda:", device);
  if (!ready[device].load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex);
    if (!ready[device].load(std::memory_order_relaxed)) {
      known[device] = query(device);
      ready[device].store(true, std::memory_order_release);
    }
  }
  return known[device];
}

DeviceScope::DeviceScope(int device) {
  check(driver().current_context(&previous_), "finding the current context");
  CUdevice current = -1;
  if (previous_ != nullptr) check(driver().context_device(&current), "finding the current device");
  if (current == device) return;
  check(cudaSetDevice(device), "selecting the GPU");
  switched_ = true;
}

DeviceScope::~DeviceScope() {
  if (switched_) driver().set_current_context(previous_);
}

}  // namespace ridgeline::gpu
