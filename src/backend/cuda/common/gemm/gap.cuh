// Fills the rows of a grouped GEMM's result that are in no group.
#pragma once

#include "core/epilogue.h"

namespace ridgeline::gpu {

// A thread's place among those that share some work.
struct Share {
  int64_t index;
  int64_t count;
};

// Gives rows from `first` to `end` their residual, or zeros. `aligned` says that each row is whole 16-byte
// units.
RL_DEVICE void fill_gap(const Matrix& out, const Epilogue& epilogue, int64_t first, int64_t end,
                        int64_t columns, bool aligned, Share rows, Share in_row) {
  const bool has_residual = epilogue.residual.present();
  const int64_t step = aligned && !has_residual ? static_cast<int>(sizeof(uint4)) / size_of(out.dtype) : 1;
#pragma unroll 1
  for (int64_t row = first + rows.index; row < end; row += rows.count) {
#pragma unroll 1
    for (int64_t column = in_row.index * step; column < columns; column += in_row.count * step) {
      if (step > 1) {
        write_at(out.address({}, row, column), uint4{});
      } else {
        const float residual = has_residual ? epilogue.residual.load({}, row, column) : 0.0F;
        out.store({}, row, column, epilogue.residual_scale * residual);
      }
    }
  }
}

}  // namespace ridgeline::gpu
