#include "dispatch/dlpack.h"

#include <cmath>

#include "core/error.h"

namespace ridgeline {
namespace {

std::string describe(DLDataType dtype) {
  const int bits = dtype.bits;
  const std::string lanes = dtype.lanes == 1 ? "" : concatenate('x', dtype.lanes);
  switch (dtype.code) {
    case kDLInt: return concatenate("int", bits, lanes);
    case kDLUInt: return concatenate("uint", bits, lanes);
    case kDLComplex: return concatenate("complex", bits, lanes);
    case kDLBool: return concatenate("bool", bits, lanes);
    default: return concatenate("float", bits, lanes);
  }
}

Dtype dtype_from_dlpack(const ArrayName& name, DLDataType dtype) {
  for (size_t i = 0; i < kDlpackDtypes.size(); ++i) {
    const DLDataType known = kDlpackDtypes[i];
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == known.lanes)
      return static_cast<Dtype>(i);
  }
  refuse_dtype(name, describe(dtype));
}

std::string_view dtypes_of(ArrayKind kind) {
  switch (kind) {
    case ArrayKind::kIndices: return "int32 or int64";
    case ArrayKind::kMask: return "bool, float16, bfloat16 or float32";
    case ArrayKind::kReal: return "float16, bfloat16, float32 or float64";
    case ArrayKind::kKey: return "uint32 or int32";
    case ArrayKind::kCounter: return "int32, uint32 or int64";
    case ArrayKind::kUnsigned: return "uint8, uint16, uint32 or uint64";
    case ArrayKind::kBool: return "bool";
    case ArrayKind::kAny: return "a dtype that some operation takes";
    default: return "float16, bfloat16 or float32";
  }
}

// CuPy divides a stride's bytes as an unsigned number, so it exports -1 as 2^64 / size - 1. That is the same
// address modulo 2^64.
int64_t signed_stride(int64_t stride, int element_bytes) {
  return static_cast<int64_t>(static_cast<uint64_t>(stride) * element_bytes) / element_bytes;
}

// Bounds the array's extent, so that no later sum of offsets overflows. The stride of an axis of size 1, or
// of an empty array, may be anything.
void check_extent(const ArrayName& name, Tensor& tensor) {
  constexpr double kMostBytes = 0x1p57;  // No processor has longer addresses.
  double extent = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const double step = std::abs(static_cast<double>(tensor.strides[axis])) * size_of(tensor.dtype);
    if (step > kMostBytes && (tensor.shape[axis] == 1 || tensor.empty())) tensor.strides[axis] = 0;
    extent += step * static_cast<double>(tensor.shape[axis] - 1);
  }
  if (extent > kMostBytes && !tensor.empty()) {
    fail(Failure::kInvalidValue, name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         ", which reach beyond any memory");
  }
}

}  // namespace

void refuse_dtype(const ArrayName& name, std::string_view dtype) {
  if (!name.part.empty())
    fail(Failure::kInvalidType, name, " is ", dtype, ", which no quantised format uses");
  fail(Failure::kInvalidType, name, " is ", dtype, ", but must be ", dtypes_of(name.kind));
}

Device device_from_dlpack(const ArrayName& name, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged)
    return {DeviceKind::kCuda, device.device_id};
  if (device.device_type == kDLWebGPU) return {DeviceKind::kWebGpu, device.device_id};
  fail(Failure::kUnsupportedDevice, name, " is on a device of DLPack type ",
       static_cast<int>(device.device_type), ", but must be on the CPU, a CUDA GPU or a WebGPU device");
}

void read_dlpack(const ArrayName& name, const DLTensor& source, Tensor& tensor) {
  if (source.ndim < 0 || source.ndim > kMaxRank) {
    fail(Failure::kInvalidValue, name, " has ", source.ndim, " axes, but may have 0 to ", kMaxRank);
  }
  if (source.ndim > 0 && source.shape == nullptr)
    fail(Failure::kInvalidValue, name, " has axes but no shape");
  tensor.data = address_of(source);
  tensor.dtype = dtype_from_dlpack(name, source.dtype);
  tensor.device = device_from_dlpack(name, source.device);
  for (int axis = 0; axis < source.ndim; ++axis) {
    if (source.shape[axis] < 0)
      fail(Failure::kInvalidValue, name, " has a negative size, ", source.shape[axis]);
    tensor.shape.push_back(source.shape[axis]);
    if (source.strides != nullptr)
      tensor.strides.push_back(signed_stride(source.strides[axis], size_of(tensor.dtype)));
  }
  if (source.strides == nullptr) tensor.strides = contiguous_strides(tensor.shape);
  check_extent(name, tensor);
}

}  // namespace ridgeline
