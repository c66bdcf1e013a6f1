// The CUDA driver, found at run time, and its errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace ridgeline::gpu {

struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxSetCurrent) set_current_context;
  decltype(&cuCtxGetDevice) context_device;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuTensorMapEncodeIm2col) encode_window_map;
  decltype(&cuTensorMapReplaceAddress) replace_map_address;
  decltype(&cuLaunchKernelEx) launch_kernel;
  decltype(&cuKernelSetAttribute) set_kernel_attribute;
};

// Throws if there is no usable driver.
const Driver& driver();

void check(cudaError_t status, const char* action);
[[noreturn]] void fail_in_driver(CUresult status, const char* action);

inline void check(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) fail_in_driver(status, action);
}

}  // namespace ridgeline::gpu
