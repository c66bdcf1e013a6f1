// An array as a kernel sees it.
#pragma once

#include <array>
#include <cstdint>

#include "core/indices.h"
#include "core/matrix.h"

namespace ridgeline::webgpu {

inline constexpr int kAxes = 4;
using Extents = std::array<int64_t, kAxes>;

// The shader reads it through the functions of shaders/array.wgsl, whose names begin with `name`.
struct View {
  const char* name = "";
  std::byte* data = nullptr;  // Null if the array is absent.
  Dtype dtype = Dtype::kFloat32;
  Extents sizes = {1, 1, 1, 1};
  Extents strides = {};
  bool written = false;
  // The axis along which the kernel moves `vector_width` neighbours at a time, or -1. Where their alignment
  // allows it, that takes one access.
  int vector_axis = -1;
  int vector_width = 4;
  // For each axis, the axis of the problem that it is split with when arrays are too large to bind, or -1.
  std::array<int, kAxes> split_with = {-1, -1, -1, -1};

  // Its axes are (outer batch, inner batch, row, column).
  static View of(const char* name, const Matrix& matrix, const Extents& sizes) {
    return {
        name,
        matrix.data,
        matrix.dtype,
        sizes,
        {matrix.batch_strides.outer, matrix.batch_strides.inner, matrix.row_stride, matrix.column_stride}};
  }
  // Its last two axes are the rows and the columns.
  static View of(const char* name, const Indices& indices, int64_t rows, int64_t columns) {
    const int bytes = indices.wide ? 8 : 4;
    return {name,
            indices.data,
            indices.wide ? Dtype::kInt64 : Dtype::kInt32,
            {1, 1, rows, columns},
            {0, 0, indices.row_step / bytes, indices.column_step / bytes}};
  }

  View named(const char* new_name) const { return with(&View::name, new_name); }
  View writing(bool writes = true) const { return with(&View::written, writes); }
  View along(int axis, int width = 4) const {
    return with(&View::vector_axis, axis).with(&View::vector_width, width);
  }
  View split(const std::array<int, kAxes>& axes) const { return with(&View::split_with, axes); }
  View absent() const { return with<std::byte*>(&View::data, nullptr); }

  View sliced(int axis, int64_t first, int64_t count) const {
    View part = *this;
    if (data != nullptr) part.data += first * strides[axis] * size_of(dtype);
    part.sizes[axis] = count;
    return part;
  }

  Matrix matrix() const { return {data, dtype, strides[2], strides[3], {strides[0], strides[1]}}; }

  int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
  bool present() const {
    return data != nullptr && sizes[0] > 0 && sizes[1] > 0 && sizes[2] > 0 && sizes[3] > 0;
  }

  // The distance in bytes from the first element to the last along one axis. It may be negative.
  int64_t reach(int axis) const { return (sizes[axis] - 1) * strides[axis] * size_of(dtype); }
  // From its lowest address to its highest.
  int64_t span_bytes() const;
  // The size of a dense copy, in which broadcast axes stay broadcast.
  int64_t dense_bytes() const;
  std::byte* lowest_address() const;
  bool is_vectorizable() const;

 private:
  template <class Field>
  View with(Field View::* field, const Field& value) const {
    View changed = *this;
    changed.*field = value;
    return changed;
  }
};

inline int64_t View::span_bytes() const {
  if (!present()) return 0;
  int64_t bytes = size_of(dtype);
  for (int axis = 0; axis < kAxes; ++axis) bytes += reach(axis) < 0 ? -reach(axis) : reach(axis);
  return bytes;
}

inline int64_t View::dense_bytes() const {
  if (!present()) return 0;
  int64_t bytes = size_of(dtype);
  for (int axis = 0; axis < kAxes; ++axis) bytes *= strides[axis] == 0 ? 1 : sizes[axis];
  return bytes;
}

inline std::byte* View::lowest_address() const {
  std::byte* lowest = data;
  for (int axis = 0; axis < kAxes; ++axis) lowest += reach(axis) < 0 ? reach(axis) : 0;
  return lowest;
}

inline bool View::is_vectorizable() const {
  const int bytes = vector_width * size_of(dtype);
  if (vector_axis < 0 || bytes > 16 || reinterpret_cast<uintptr_t>(data) % bytes != 0 ||
      strides[vector_axis] != 1 || sizes[vector_axis] % vector_width != 0)
    return false;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (axis != vector_axis && sizes[axis] > 1 && strides[axis] % vector_width != 0) return false;
  }
  return true;
}

}  // namespace ridgeline::webgpu
