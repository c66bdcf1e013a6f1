// The problem of setting every element of an array to one value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/tensor.h"

namespace ridgeline {

// The array is described as rows of contiguous elements. Order does not matter to a fill, so any dense array,
// however permuted or reversed, is a single row.
struct FillProblem {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  uint32_t bits = 0;
  int64_t row_length = 1;
  // The axes that step from row to row, fastest first. Strides are positive, in elements.
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  RL_HOST_DEVICE int64_t row_count() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return count;
  }

  RL_HOST_DEVICE std::byte* row_address(int64_t row) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; ++axis) {
      offset += row % sizes[axis] * strides[axis];
      row /= sizes[axis];
    }
    return data + offset * size_of(dtype);
  }
};

template <class Visit>
void for_each_address(FillProblem& problem, Visit&& visit) {
  auto& [data, dtype, bits, row_length, rank, sizes, strides] = problem;
  visit(data);
}

}  // namespace ridgeline
