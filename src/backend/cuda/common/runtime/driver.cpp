// Resolves the CUDA driver's entry points, and turns its errors into exceptions.
#include "backend/cuda/common/runtime/driver.h"

#include "core/error.h"

namespace ridgeline::gpu {
namespace {

template <class Function>
void resolve(Function& function, const char* name) {
  constexpr int kInterfaceVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableDefault, nullptr),
        "loading the CUDA driver");
  if (address == nullptr) fail(Failure::kUnsupportedDevice, "the CUDA driver has no ", name);
  function = reinterpret_cast<Function>(address);
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = [] {
    Driver functions{};
    resolve(functions.error_string, "cuGetErrorString");
    resolve(functions.current_context, "cuCtxGetCurrent");
    resolve(functions.set_current_context, "cuCtxSetCurrent");
    resolve(functions.context_device, "cuCtxGetDevice");
    resolve(functions.encode_tensor_map, "cuTensorMapEncodeTiled");
    resolve(functions.encode_window_map, "cuTensorMapEncodeIm2col");
    resolve(functions.replace_map_address, "cuTensorMapReplaceAddress");
    resolve(functions.launch_kernel, "cuLaunchKernelEx");
    resolve(functions.set_kernel_attribute, "cuKernelSetAttribute");
    return functions;
  }();
  return loaded;
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice) {
    fail(Failure::kUnsupportedDevice, "needs an NVIDIA GPU and a driver for CUDA ", CUDART_VERSION / 1000,
         " or later: ", cudaGetErrorString(status));
  }
  fail(Failure::kDevice, action, " failed: ", cudaGetErrorString(status));
}

void fail_in_driver(CUresult status, const char* action) {
  const char* text = nullptr;
  driver().error_string(status, &text);
  fail(Failure::kDevice, action, " failed: ", text != nullptr ? text : "unknown error");
}

}  // namespace ridgeline::gpu
