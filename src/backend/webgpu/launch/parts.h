// Runs a problem in parts, where its arrays are larger than one binding.
#pragma once

#include <functional>

#include "backend/webgpu/launch/bindings.h"
#include "backend/webgpu/launch/recorder.h"

namespace ridgeline::webgpu {

using Views = SmallVector<View, kMostViews>;

struct Part {
  Views views;
  Extents first = {};  // Where the part starts along each of the problem's axes.
};

// Calls `run` for parts whose views can all be bound: usually once, with the views as they are. Otherwise the
// problem is halved along the axes that `split_with` allows. A view that is small enough, but whose strides
// still span too much, goes through a dense copy. Throws if a view cannot be made small enough.
void for_each_part(Recorder& recorder, const Views& views, const std::function<void(const Part&)>& run);

// Copies the elements of one view to another of the same sizes and dtype. Either may span any distance.
void copy(Recorder& recorder, const View& from, const View& to);

}  // namespace ridgeline::webgpu
