// Describing a batch of matrices to the copy engine.
#pragma once

#include <cuda.h>

#include "problem/conv/problem.h"

namespace ridgeline::gpu {

struct Extent {
  int64_t rows;
  int64_t columns;
};

// The matrix must be tma_addressable. A box's row is 32, 64 or 128 bytes, and is swizzled over that span.
// Loads past an edge give zeros, and fp32 is rounded to TF32 on the way.
void encode_tensor_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                       Extent box);

// The same, but one copy moves `run` boxes that lie side by side, and one after another in shared memory. The
// matrix must be a whole number of boxes wide.
void encode_run_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes, Extent box,
                    int run);

// A box's rows land 128 bytes apart, swizzled, however narrow it is. The rest of each is left as it was.
void encode_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes, Extent box);

// The same, with the inner batch axis before the rows: a box holds a row of each of `matrices`, then the
// next.
void encode_interleaved_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                                 Extent box, int matrices);

// A box has 128 bytes of channels from each pixel of a square, line by line.
void encode_patch_map(CUtensorMap& map, const Windows& images, int side);

// A box has 128 bytes of channels from each of `box_windows` windows. The padding reads as zeros.
void encode_window_map(CUtensorMap& map, const Windows& windows, int box_windows);

}  // namespace ridgeline::gpu
