// Builds the list of a built-in workload's operations.
#pragma once

#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

class Sequence {
 public:
  std::vector<Work> take() { return std::move(works_); }

 protected:
  void add(const Work& work) { works_.push_back(work); }

  void linear(int64_t rows, int64_t columns, int64_t k) {
    add({.kind = Kind::kLinear, .rows = rows, .columns = columns, .k = k});
  }
  void pass(Kind kind, int64_t rows, int64_t columns, int64_t bytes_each = 4,
            Access access = Access::kDense) {
    add({.kind = kind,
         .access = access,
         .rows = rows,
         .columns = columns,
         .moved_bytes = rows * columns * bytes_each});
  }
  void elementwise(Role role, int64_t count, int64_t bytes_each = 4, Access access = Access::kDense) {
    pass(Kind::kElementwise, 1, count, bytes_each, access);
    works_.back().role = role;
  }
  void concatenate(int64_t count) {
    add({.kind = Kind::kCopy, .role = Role::kIdentity, .columns = count, .moved_bytes = 4 * count});
  }
  void residual(int64_t count, Access access = Access::kDense) {
    elementwise(Role::kResidual, count, 6, access);
  }

 private:
  std::vector<Work> works_;
};

}  // namespace ridgeline::sim
