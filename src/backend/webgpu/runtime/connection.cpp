#include "backend/webgpu/runtime/connection.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <sstream>
#include <vector>

#include "backend/webgpu/runtime/dawn.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// Shaders index a binding with an i32.
constexpr uint64_t kMostBindingBytes = (uint64_t{1} << 31) - 256;

template <class Handle>
struct Answer {
  bool done = false;
  Handle handle = nullptr;
  std::string message;

  template <class Status>
  static void receive(Status /*status*/, Handle handle, WGPUStringView message, void* self,
                      void* /*unused*/) {
    *static_cast<Answer*>(self) = {true, handle, std::string(text_of(message))};
  }
};

std::string_view api_name(WGPUBackendType type) {
  switch (type) {
    case WGPUBackendType_Metal: return "Metal";
    case WGPUBackendType_Vulkan: return "Vulkan";
    case WGPUBackendType_D3D12: return "Direct3D 12";
    default: return "";
  }
}

// Prefers 16-bit operands, and then the largest shape. The kernels need square shapes and one subgroup size.
std::optional<MatrixShape> best_matrix_shape(std::span<const dawn::MatrixConfig> configs, int subgroup_size) {
  std::optional<MatrixShape> best;
  for (const dawn::MatrixConfig& config : configs) {
    const bool half = config.operand_type == dawn::kFloat16;
    const auto size = static_cast<int>(config.m);
    if (config.result_type != dawn::kFloat32 || (!half && config.operand_type != dawn::kFloat32) ||
        config.n != config.m || config.k != config.m || (size != 8 && size != 16) ||
        subgroup_size % size != 0)
      continue;
    if (!best || std::pair(half, size) > std::pair(best->half_operands, best->m))
      best = {half, size, size, size, subgroup_size};
  }
  return best;
}

// RIDGELINE_WEBGPU_MATRICES is "off", or for tests a shape to assume: "BITS SIZE SUBGROUP_SIZE".
void override_matrix_shape(std::optional<MatrixShape>& shape) {
  const char* given = std::getenv("RIDGELINE_WEBGPU_MATRICES");
  if (given == nullptr || *given == '\0') return;
  if (std::string_view(given) == "off") return shape.reset();
  int bits = 0;
  int size = 0;
  int subgroup_size = 0;
  if (!(std::istringstream(given) >> bits >> size >> subgroup_size) || (size != 8 && size != 16) ||
      subgroup_size < size)
    fail(Failure::kInvalidValue, "RIDGELINE_WEBGPU_MATRICES is '", given, "', but must be 'off' or unset");
  if (shape) shape = {bits == 16, size, size, size, subgroup_size};
}

}  // namespace

Connection::Connection(const Provider& provider) : api_(provider) {
  dawn::Toggles toggles;
  const WGPUInstanceFeatureName timed_wait = WGPUInstanceFeatureName_TimedWaitAny;
  WGPUInstanceDescriptor descriptor{};
  if (api_.is_dawn()) descriptor = {&toggles.chain, 1, &timed_wait, nullptr};
  instance_ = api_.CreateInstance(&descriptor);
  if (instance_ == nullptr) fail(Failure::kUnsupportedDevice, provider.path, " could not start");
  WGPUAdapter adapter = request_adapter();
  describe(adapter);
  if (capabilities_.api.empty())
    fail(Failure::kUnsupportedDevice, "there is no adapter for Metal, Vulkan or Direct3D 12");
  request_device(adapter);
}

WGPUAdapter Connection::request_adapter() {
  dawn::Toggles toggles;
  const WGPURequestAdapterOptions options{.nextInChain = api_.is_dawn() ? &toggles.chain : nullptr,
                                          .powerPreference = WGPUPowerPreference_HighPerformance};
  Answer<WGPUAdapter> answer;
  wait(api_.InstanceRequestAdapter(
           instance_, &options,
           {nullptr, WGPUCallbackMode_AllowProcessEvents, Answer<WGPUAdapter>::receive, &answer, nullptr}),
       answer.done);
  if (answer.handle == nullptr) fail(Failure::kUnsupportedDevice, "there is no adapter: ", answer.message);
  return answer.handle;
}

void Connection::describe(WGPUAdapter adapter) {
  const auto dawn_has = [&](WGPUFeatureName feature) {
    return api_.is_dawn() && api_.AdapterHasFeature(adapter, feature) != 0;
  };
  const bool has_matrices = dawn_has(dawn::kSubgroupMatrixFeature) && dawn_has(WGPUFeatureName_Subgroups) &&
                            dawn_has(WGPUFeatureName_ShaderF16);
  dawn::MatrixConfigs matrices;
  WGPUAdapterInfo info{.nextInChain = has_matrices ? &matrices.chain : nullptr};
  api_.AdapterGetInfo(adapter, &info);
  api_.AdapterGetLimits(adapter, &limits_);
  const int cores = info.adapterType == WGPUAdapterType_DiscreteGPU ? 128 : 32;
  capabilities_ = {
      .name = std::string(text_of(info.device)),
      .api = std::string(api_name(info.backendType)),
      .cores = info.adapterType == WGPUAdapterType_CPU ? 4 : cores,
      .is_software = info.adapterType == WGPUAdapterType_CPU,
      .binding_bytes = static_cast<int64_t>(std::min(limits_.maxStorageBufferBindingSize, kMostBindingBytes)),
      .buffer_bytes = static_cast<int64_t>(std::min(limits_.maxBufferSize, uint64_t{1} << 39)),
      .host_pointers = dawn_has(dawn::kHostPointerFeature)};
  // Apple's GPUs report a range of subgroup sizes, but run compute shaders with 32.
  const bool is_apple = text_of(info.vendor) == "apple";
  if (is_apple || info.subgroupMinSize == info.subgroupMaxSize) {
    capabilities_.matrix = best_matrix_shape({matrices.configs, matrices.count},
                                             is_apple ? 32 : static_cast<int>(info.subgroupMaxSize));
  }
  override_matrix_shape(capabilities_.matrix);
  // Tests set a small limit, to cover the arrays that are larger than one binding.
  if (const char* bytes = std::getenv("RIDGELINE_WEBGPU_BINDING_BYTES"))
    capabilities_.binding_bytes =
        std::clamp<int64_t>(std::strtoll(bytes, nullptr, 10), 1 << 19, capabilities_.binding_bytes);
  api_.AdapterInfoFreeMembers(info);
}

void Connection::request_device(WGPUAdapter adapter) {
  std::vector<WGPUFeatureName> features;
  if (capabilities_.matrix)
    features = {dawn::kSubgroupMatrixFeature, WGPUFeatureName_Subgroups, WGPUFeatureName_ShaderF16};
  if (capabilities_.host_pointers) features.push_back(dawn::kHostPointerFeature);
  const auto on_lost = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView message, void* self,
                          void*) {
    static_cast<Connection*>(self)->record_failure("was lost", text_of(message));
  };
  const auto on_error = [](const WGPUDevice*, WGPUErrorType, WGPUStringView message, void* self, void*) {
    static_cast<Connection*>(self)->record_failure("reported an error", text_of(message));
  };
  dawn::Toggles toggles;
  // Every kernel fits in Apple's 32 KB of workgroup memory. This limit makes any other adapter check that.
  limits_.maxComputeWorkgroupStorageSize = std::min(limits_.maxComputeWorkgroupStorageSize, 32768U);
  limits_.maxImmediateSize = 0;
  const WGPUDeviceDescriptor descriptor{
      .nextInChain = api_.is_dawn() ? &toggles.chain : nullptr,
      .requiredFeatureCount = features.size(),
      .requiredFeatures = features.data(),
      .requiredLimits = &limits_,
      .deviceLostCallbackInfo = {nullptr, WGPUCallbackMode_AllowSpontaneous, on_lost, this, nullptr},
      .uncapturedErrorCallbackInfo = {nullptr, on_error, this, nullptr}};
  Answer<WGPUDevice> answer;
  wait(api_.AdapterRequestDevice(
           adapter, &descriptor,
           {nullptr, WGPUCallbackMode_AllowProcessEvents, Answer<WGPUDevice>::receive, &answer, nullptr}),
       answer.done);
  if (answer.handle == nullptr)
    fail(Failure::kUnsupportedDevice, capabilities_.name, " could not be opened: ", answer.message);
  device_ = answer.handle;
  queue_ = api_.DeviceGetQueue(device_);
}

// wgpu-native has no futures. It answers every request at once, except those that wait for the queue.
void Connection::wait(WGPUFuture future, const bool& done) const {
  WGPUFutureWaitInfo info{future, 0};
  while (!done) {
    if (api_.is_dawn()) {
      if (api_.InstanceWaitAny(instance_, 1, &info, UINT64_MAX) == WGPUWaitStatus_Error)
        fail(Failure::kDevice, "waiting for the WebGPU device failed");
    } else {
      api_.device_poll(device_, 1, nullptr);
    }
  }
}

std::string Connection::error_of(const std::function<void()>& calls) const {
  constexpr std::array kFilters = {WGPUErrorFilter_Validation, WGPUErrorFilter_OutOfMemory,
                                   WGPUErrorFilter_Internal};
  // wgpu-native ends the process if it is given the last.
  const size_t filters = api_.is_dawn() ? 3 : 2;
  for (size_t i = 0; i < filters; ++i) api_.DevicePushErrorScope(device_, kFilters[i]);
  calls();
  struct Popped {
    bool done = false;
    std::string error;
  } popped;
  const auto receive = [](WGPUPopErrorScopeStatus, WGPUErrorType type, WGPUStringView message, void* self,
                          void*) {
    auto& result = *static_cast<Popped*>(self);
    if (type != WGPUErrorType_NoError && result.error.empty())
      result.error = text_of(message).empty() ? "an unknown error" : text_of(message);
    result.done = true;
  };
  for (size_t i = 0; i < filters; ++i) {
    popped.done = false;
    wait(api_.DevicePopErrorScope(device_,
                                  {nullptr, WGPUCallbackMode_AllowProcessEvents, receive, &popped, nullptr}),
         popped.done);
  }
  check();
  return popped.error;
}

void Connection::check() const {
  const std::scoped_lock lock(failure_mutex_);
  if (!failure_.empty()) fail(Failure::kDevice, failure_);
}

void Connection::record_failure(std::string_view what, std::string_view message) {
  const std::scoped_lock lock(failure_mutex_);
  if (failure_.empty()) {
    failure_ = concatenate("the WebGPU device ", what, ", so its arrays are gone, and the program must be ",
                           "restarted: ", message);
  }
}

}  // namespace ridgeline::webgpu
