// How a dispatch's arrays become storage buffer bindings.
#pragma once

#include <span>

#include "backend/webgpu/launch/view.h"
#include "backend/webgpu/runtime/buffers.h"
#include "core/small_vector.h"

namespace ridgeline::webgpu {

inline constexpr int kMostViews = 14;

// The element type of a binding's array. WGSL has no narrower store than 32 bits, so single narrower values
// are written with atomics.
enum class Unit : uint8_t { kWord, kTwoWords, kFourWords, kAtomicWord };

// How the shader reaches one view.
struct Access {
  int binding = -1;  // -1 if the view is absent.
  bool vectorized = false;
  int32_t first = 0;  // The index of the view's first element in the binding.
};

struct BoundViews {
  SmallVector<Access, kMostViews> accesses;
  SmallVector<Binding, kMostViews> bindings;
  SmallVector<Unit, kMostViews> units;  // For each binding.
};

// WebGPU forbids binding one buffer as both read-only and writable, and forbids writable bindings that
// overlap. So every binding of a written buffer is writable, and views that overlap there share one.
BoundViews bind(std::span<const View> views, const Buffers& buffers, int64_t binding_bytes);

}  // namespace ridgeline::webgpu
