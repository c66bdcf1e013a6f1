// As much of the CUDA runtime and driver as the back end calls, for one H100 whose memory is the host's.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "backend/cpu/backend.h"
#include "backend/cuda/backend.h"
#include "backend/cuda/common/runtime/cluster_probe.h"
#include "backend/cuda/plan/gpu.h"
#include "emulator/copies.h"
#include "emulator/machine.h"

namespace ridgeline::emulator {
namespace {

constexpr int kBusBits = 5120;

thread_local std::string last_error;

CUresult failed(std::string_view why) {
  last_error = why;
  return CUDA_ERROR_UNKNOWN;
}

CUresult error_string(CUresult /*status*/, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

CUresult do_nothing() { return CUDA_SUCCESS; }

CUresult replace_address(CUtensorMap* map, void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) return failed("a tensor map's address is misaligned");
  reinterpret_cast<TensorMap*>(map)->data = static_cast<std::byte*>(address);
  return CUDA_SUCCESS;
}

CUresult encode(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* address,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                CUtensorMapSwizzle swizzle) {
  const bool tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  TensorMap map{.sizes = {1, 1, 1, 1, 1},
                .strides = {type == CU_TENSOR_MAP_DATA_TYPE_UINT8
                                ? 1U
                                : (tf32 || type == CU_TENSOR_MAP_DATA_TYPE_INT32 ? 4U : 2U)},
                .box = {1, 1, 1, 1, 1},
                .swizzle_bytes = 16U << swizzle,
                .rounds_to_tf32 = tf32};
  for (uint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > UINT32_MAX || box[axis] == 0 || box[axis] > 256)
      return failed("a tensor map's size or box is out of range");
    if (axis > 0 && (strides[axis - 1] % 16 != 0 || strides[axis - 1] >> 40 != 0))
      return failed("a tensor map's stride is invalid");
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    if (axis > 0) map.strides[axis] = strides[axis - 1];
  }
  if (const uint64_t row_bytes = map.box[0] * map.strides[0];
      (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && row_bytes > map.swizzle_bytes) || row_bytes % 16 != 0)
    return failed("a box's row is not whole units within its swizzle's span");
  std::memcpy(encoded, &map, sizeof(map));
  return replace_address(encoded, address);
}

CUresult encode_windows(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* address,
                        const cuuint64_t* sizes, const cuuint64_t* strides, const int* first, const int* last,
                        cuuint32_t channels, cuuint32_t windows, const cuuint32_t* steps,
                        CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle) {
  const cuuint32_t box[] = {channels, windows, 1, 1};
  if (rank != 4) return failed("only windows of images are emulated");
  const CUresult status =
      encode(encoded, type, rank, address, sizes, strides, box, steps, interleave, swizzle);
  auto& map = *reinterpret_cast<TensorMap*>(encoded);
  map.has_windows = true;
  for (int side = 0; side < 2; ++side) {
    if (!std::in_range<int8_t>(first[side]) || !std::in_range<int8_t>(last[side]) || steps[side + 1] > 8)
      return failed("a window's corner or step is out of range");
    map.first_start[side] = static_cast<int16_t>(first[side]);
    map.last_start_from_end[side] = static_cast<int16_t>(last[side]);
    map.steps[side] = steps[side + 1];
  }
  return status;
}

// A kernel's one argument is a struct of unknown size, which x86-64 passes on the stack. A larger struct that
// starts with the same bytes serves as well.
struct alignas(alignof(CUtensorMap)) Argument {
  static constexpr size_t kPageBytes = 4096;
  std::byte bytes[kPageBytes];

  explicit Argument(std::byte* source) {
    const size_t in_first_page = kPageBytes - reinterpret_cast<uintptr_t>(source) % kPageBytes;
    const bool next_is_mapped = msync(source + in_first_page, kPageBytes, MS_ASYNC) == 0;
    std::memcpy(bytes, source, next_is_mapped ? kPageBytes : in_first_page);
  }
};

using Kernel = void (*)(Argument);

std::mutex one_at_a_time;
std::map<Kernel, int> opted_in_shared_bytes;

CUresult set_kernel_attribute(CUfunction_attribute which, int value, Kernel kernel) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return failed("an attribute is not emulated");
  const std::scoped_lock lock(one_at_a_time);
  opted_in_shared_bytes[kernel] = value;
  return CUDA_SUCCESS;
}

CUresult launch_kernel(const CUlaunchConfig* config, Kernel kernel, void** arguments) {
  constexpr int kSharedBytesWithoutOptIn = 48 << 10;
  const std::scoped_lock lock(one_at_a_time);
  if (std::cmp_greater(config->sharedMemBytes,
                       std::max(kSharedBytesWithoutOptIn, opted_in_shared_bytes[kernel])))
    return failed("a kernel asks for more shared memory than it has opted in to");
  const Argument argument(static_cast<std::byte*>(arguments[0]));
  Launch launch{.grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                .threads = static_cast<int>(config->blockDimX),
                .cluster_size = 1,
                .shared_bytes = static_cast<int>(config->sharedMemBytes),
                .body = [&] { kernel(argument); }};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      launch.cluster_size = static_cast<int>(config->attrs[i].value.clusterDim.x);
  }
  const std::string error = run(launch);
  return error.empty() ? CUDA_SUCCESS : failed(error);
}

void* driver_function(std::string_view name) {
  if (name == "cuGetErrorString") return reinterpret_cast<void*>(&error_string);
  if (name == "cuTensorMapEncodeTiled") return reinterpret_cast<void*>(&encode);
  if (name == "cuTensorMapEncodeIm2col") return reinterpret_cast<void*>(&encode_windows);
  if (name == "cuTensorMapReplaceAddress") return reinterpret_cast<void*>(&replace_address);
  if (name == "cuLaunchKernelEx") return reinterpret_cast<void*>(&launch_kernel);
  if (name == "cuKernelSetAttribute") return reinterpret_cast<void*>(&set_kernel_attribute);
  return reinterpret_cast<void*>(&do_nothing);
}

}  // namespace
}  // namespace ridgeline::emulator

// Arrays on the host go to the emulated GPU.
const ridgeline::Backend& ridgeline::cpu::backend() { return gpu::backend(); }

int ridgeline::gpu::count_resident_clusters(int cluster_size) {
  return kH100.resident_clusters[cluster_size];
}

// The emulated GPU is not listed, so that no framework looks for it.
cudaError_t cudaGetDeviceCount(int* /*count*/) { return cudaErrorNoDevice; }
cudaError_t cudaDriverGetVersion(int* /*version*/) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "the GPU is emulated"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int /*device*/) {
  card->major = 9;
  card->multiProcessorCount = ridgeline::kH100.sm_count;
  card->l2CacheSize = ridgeline::kH100.l2_bytes;
  card->memoryBusWidth = ridgeline::emulator::kBusBits;
  return cudaSuccess;
}

// The back end asks only for the memory's clock rate.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*which*/, int /*device*/) {
  *value = static_cast<int>(ridgeline::kH100.bytes_per_second * 8 / ridgeline::emulator::kBusBits / 2e3);
  return cudaSuccess;
}

cudaError_t cudaGetKernel(cudaKernel_t* handle, const void* kernel) {
  *handle = static_cast<cudaKernel_t>(const_cast<void*>(kernel));
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  *address = ridgeline::emulator::driver_function(name);
  return cudaSuccess;
}
