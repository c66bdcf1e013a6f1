// Which matrices TMA can address, and how the others are repacked so that it can.
#pragma once

#include <cstddef>
#include <optional>

#include "backend/cuda/plan/gemm/tile.h"
#include "core/matrix.h"

namespace ridgeline {

// Whether TMA can walk the matrix with its columns as the contiguous axis.
bool tma_addressable(const Matrix& matrix, int64_t rows, int64_t columns);

// The major axis with which TMA can load the operand for wgmma in place, if it can.
std::optional<Major> tma_major(const Matrix& operand, int64_t rows, int64_t k);

// A dense, aligned copy of an operand. Broadcast batch axes stay broadcast.
struct Repacked {
  Matrix matrix;  // Its address is not set yet.
  Major major;
  BatchIndex batch_sizes;
  size_t bytes;
};

Repacked repacked_layout(const Matrix& operand, int64_t rows, int64_t k, BatchIndex batch_sizes);

}  // namespace ridgeline
