#include "backend/webgpu/launch/bindings.h"

#include <algorithm>
#include <tuple>

#include "core/arithmetic.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

constexpr int64_t kOffsetAlignment = 256;

struct Placed {
  int view;
  WGPUBuffer buffer;
  int64_t begin;
  int64_t end;
  int64_t offset;  // Of the view's first element.
};

Unit unit_of(const View& view, bool vectorized) {
  const int bytes = size_of(view.dtype) * (vectorized ? view.vector_width : 1);
  if (!vectorized || bytes == 4) return view.written && bytes < 4 ? Unit::kAtomicWord : Unit::kWord;
  return bytes == 8 ? Unit::kTwoWords : Unit::kFourWords;
}

// Views that share a binding keep their vector accesses only if they agree on its type.
void add_binding(std::span<const Placed> group, std::span<const View> views, const Binding& binding,
                 BoundViews& bound) {
  const auto preferred = [&](const Placed& each) {
    return unit_of(views[each.view], views[each.view].is_vectorizable());
  };
  Unit unit = preferred(group[0]);
  const bool agree = std::ranges::all_of(group, [&](const Placed& each) { return preferred(each) == unit; });
  if (!agree) {
    const auto needs_atomics = [&](const Placed& each) {
      return unit_of(views[each.view], false) == Unit::kAtomicWord;
    };
    unit = std::ranges::any_of(group, needs_atomics) ? Unit::kAtomicWord : Unit::kWord;
  }
  for (const Placed& each : group) {
    const View& view = views[each.view];
    const int64_t first = (each.offset - static_cast<int64_t>(binding.offset)) / size_of(view.dtype);
    bound.accesses[each.view] = {bound.bindings.size(), agree && view.is_vectorizable(),
                                 static_cast<int32_t>(first)};
  }
  bound.bindings.push_back(binding);
  bound.units.push_back(unit);
}

}  // namespace

BoundViews bind(std::span<const View> views, const Buffers& buffers, int64_t binding_bytes) {
  BoundViews bound;
  SmallVector<Placed, kMostViews> all;
  for (int i = 0; i < std::ssize(views); ++i) {
    bound.accesses.push_back({});
    if (!views[i].present()) continue;
    const std::byte* lowest = views[i].lowest_address();
    const BufferRange range = buffers.find(lowest, views[i].span_bytes());
    all.push_back({i, range.buffer, range.offset / kOffsetAlignment * kOffsetAlignment,
                   round_up(range.offset + views[i].span_bytes(), 16),
                   range.offset + (views[i].data - lowest)});
  }
  // Bindings are numbered in the views' order, so that a kernel's text does not depend on addresses.
  for (const Placed& first : all) {
    if (bound.accesses[first.view].binding >= 0) continue;
    SmallVector<Placed, kMostViews> group{first};
    auto [view, buffer, begin, end, offset] = group[0];
    const bool writable = std::ranges::any_of(all, [&, own = buffer](const Placed& each) {
      return each.buffer == own && views[each.view].written;
    });
    for (int i = 0; writable && i < all.size(); ++i) {
      const Placed& other = all[i];
      if (other.buffer != buffer || other.begin >= end || other.end <= begin ||
          std::ranges::count(group, other.view, &Placed::view) > 0)
        continue;
      std::tie(begin, end) = std::pair(std::min(begin, other.begin), std::max(end, other.end));
      group.push_back(other);
      i = -1;  // The range has grown, so it may now meet a view that was passed over.
    }
    if (end - begin > binding_bytes) {
      fail(Failure::kUnsupportedDevice, views[view].name, " and what overlaps it span ", end - begin,
           " bytes, but the WebGPU device binds at most ", binding_bytes);
    }
    add_binding({group.begin(), group.end()}, views,
                {buffer, static_cast<uint64_t>(begin), static_cast<uint64_t>(end - begin), writable}, bound);
  }
  return bound;
}

}  // namespace ridgeline::webgpu
