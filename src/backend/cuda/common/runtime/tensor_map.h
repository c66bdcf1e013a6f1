// Builds the tensor maps that describe a batch of matrices or images to TMA.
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

// Like encode_tensor_map, but a box's rows may be longer, and land unswizzled and unrounded.
void encode_dense_map(CUtensorMap& map, Matrix matrix, Extent size, BatchIndex batch_sizes, Extent box);

// Like encode_tensor_map, but one copy moves `boxes` boxes that lie side by side in the matrix and one after
// another in shared memory. The matrix must be a whole number of boxes wide.
void encode_run_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes, Extent box,
                    int boxes);

// Encodes a map for swizzle atoms: a box's rows land 128 bytes apart, swizzled, however narrow the box is.
// The rest of each row in shared memory is left as it was.
void encode_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes, Extent box);

// Like encode_atom_map, with the inner batch axis before the rows: a box holds one row from each of
// `matrices` matrices, then the next row from each.
void encode_interleaved_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                                 Extent box, int matrices);

// Encodes a map whose box has 128 bytes of channels from each pixel of a square patch, row by row.
void encode_patch_map(CUtensorMap& map, const Windows& images, int side);

// Encodes an im2col map, whose box has 128 bytes of channels from each of `box_windows` windows. The padding
// reads as zeros.
void encode_window_map(CUtensorMap& map, const Windows& windows, int box_windows);

}  // namespace ridgeline::gpu
