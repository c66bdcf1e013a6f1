// A borrowed, strided view of an array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>

#include "core/dtype.h"
#include "core/small_vector.h"

namespace ridgeline {

inline constexpr int kMaxRank = 32;

// Two spare axes, for the ones that lowering adds to a vector.
using Dims = SmallVector<int64_t, kMaxRank + 2>;

inline std::ostream& operator<<(std::ostream& text, const Dims& dims) {
  text << '[';
  for (int i = 0; i < dims.size(); ++i) text << (i == 0 ? "" : ", ") << dims[i];
  return text << ']';
}

enum class DeviceKind : uint8_t { kCpu, kCuda, kWebGpu };

inline constexpr std::array<std::string_view, 3> kDeviceKindNames = {"cpu", "cuda", "webgpu"};

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

inline std::ostream& operator<<(std::ostream& text, const Device& device) {
  text << kDeviceKindNames[static_cast<size_t>(device.kind)];
  return device.kind == DeviceKind::kCpu ? text : text << ':' << device.index;
}

struct Quantized;
struct SymbolicLayout;

struct Tensor {
  // On a device with no pointers, its back end encodes a buffer and an offset in this.
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Device device;
  bool read_only = false;
  bool constant = false;  // The caller declares that no kernel that is still running writes it.
  Dims shape;
  Dims strides;  // In elements; any sign.
  // Set for a quantised array. The fields above then describe its stored values, except that the shape counts
  // each FP4 value, and not each byte.
  const Quantized* parts = nullptr;
  // Set only while a shape rule runs for a framework's compiler. `shape` then has -1 for a symbolic size.
  const SymbolicLayout* symbolic = nullptr;

  int rank() const { return shape.size(); }
  bool empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

  // Axes counted from the end, as broadcasting aligns them: 0 is the last. A missing axis has size 1, and an
  // axis of size 1 has stride 0.
  int64_t size_from_end(int axis) const { return axis < rank() ? shape[rank() - 1 - axis] : 1; }
  int64_t stride_from_end(int axis) const {
    return size_from_end(axis) == 1 ? 0 : strides[rank() - 1 - axis];
  }

  void insert_unit_axis(int axis) {
    shape.insert(axis, 1);
    strides.insert(axis, 0);
  }
};

inline Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace ridgeline
