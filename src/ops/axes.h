// Reduces the leading axes of a group of arrays to the two batch axes that kernels walk.
#pragma once

#include <algorithm>
#include <array>

#include "core/operand.h"
#include "core/quantized.h"

namespace ridgeline {

// An axis, with each array's stride along it.
template <int kArrays>
struct Axis {
  int64_t size;
  std::array<int64_t, kArrays> strides;

  bool continues_into(const Axis& outer) const {
    for (int i = 0; i < kArrays; ++i) {
      if (outer.strides[i] != strides[i] * size) return false;
    }
    return true;
  }

  // An operand takes three consecutive strides from `first` on: its values', its scales' and its third
  // part's.
  void set_operand_strides(int first, const Tensor& tensor, int from_end) {
    strides[first] = tensor.stride_from_end(from_end);
    if (tensor.parts == nullptr) return;
    strides[first + 1] = tensor.parts->scales.stride_from_end(from_end);
    strides[first + 2] = tensor.parts->third.stride_from_end(from_end);
  }
};

// One launch's share of the axes.
template <int kArrays>
struct Batch {
  Axis<kArrays> outer;
  Axis<kArrays> inner;
  std::array<int64_t, kArrays> offsets;

  BatchIndex sizes() const { return {outer.size, inner.size}; }

  void place(int array, Matrix& matrix) const {
    if (!matrix.present()) return;
    matrix.data += offsets[array] * size_of(matrix.dtype);
    matrix.batch_strides = {outer.strides[array], inner.strides[array]};
  }
  void place(int first, Operand& operand) const {
    place(first, operand.values);
    place(first + 1, operand.scales);
    place(first + 2, operand.global_scale);
    place(first + 2, operand.zeros);
  }
};

template <int kArrays>
class Axes {
 public:
  // Axes must be added innermost first. Neighbouring axes merge wherever every array's strides allow it.
  void add(const Axis<kArrays>& axis) {
    if (axis.size == 1) return;
    if (!axes_.empty() && axes_.back().continues_into(axis)) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }

  // Removes and returns the axis with the highest score, or an axis of size 1 if none scores above 0.
  template <class Score>
  Axis<kArrays> take_best(Score score) {
    const auto* best = std::ranges::max_element(axes_, {}, score);
    if (best == axes_.end() || score(*best) == 0) return {1, {}};
    return axes_.remove(static_cast<int>(best - axes_.begin()));
  }

  Axis<kArrays> take_longest() {
    return take_best([](const Axis<kArrays>& axis) { return axis.size; });
  }

  // Calls visit(offsets) with each array's offset, for each combination of indices along the axes.
  template <class Visit>
  void for_each_index(Visit&& visit) const {
    int64_t count = 1;
    for (const Axis<kArrays>& axis : axes_) count *= axis.size;
    for (int64_t index = 0; index < count; ++index) {
      std::array<int64_t, kArrays> offsets = {};
      int64_t rest = index;
      for (const Axis<kArrays>& axis : axes_) {
        for (int i = 0; i < kArrays; ++i) offsets[i] += rest % axis.size * axis.strides[i];
        rest /= axis.size;
      }
      visit(offsets);
    }
  }

  // Visits one batch for each launch. The longest axis becomes the batch's outer axis, and each combination
  // of indices along the remaining axes takes a launch of its own.
  template <class Visit>
  void for_each_batch(const Axis<kArrays>& inner, Visit&& visit) {
    const Axis<kArrays> outer = take_longest();
    for_each_index([&](const auto& offsets) { visit(Batch<kArrays>{outer, inner, offsets}); });
  }

  // The same, with the two longest axes as the batch.
  template <class Visit>
  void for_each_batch(Visit&& visit) {
    for_each_batch(take_longest(), visit);
  }

 private:
  SmallVector<Axis<kArrays>, kMaxRank + 2> axes_;
};

}  // namespace ridgeline
