#include "cuda/runtime/tensor_map.h"

#include <array>

#include "core/arithmetic.h"
#include "cuda/runtime/driver.h"

namespace ridgeline::gpu {
namespace {

CUtensorMapDataType element_type(Dtype dtype) {
  if (size_of(dtype) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (dtype == Dtype::kFloat32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return dtype == Dtype::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

CUtensorMapSwizzle swizzle_over(int64_t bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

}  // namespace

void encode_tensor_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                       Extent box) {
  const int element_bytes = size_of(matrix.dtype);
  const std::array<int64_t, 3> outer_sizes = {size.rows, batch_sizes.inner, batch_sizes.outer};
  const std::array<int64_t, 3> outer_strides = {matrix.row_stride, matrix.batch_strides.inner,
                                                matrix.batch_strides.outer};
  std::array<cuuint64_t, 4> sizes = {static_cast<cuuint64_t>(size.columns)};
  std::array<cuuint64_t, 3> strides{};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    // A broadcast axis gets size 1, and a stride that is legal but never used.
    const bool broadcast = outer_strides[axis] == 0;
    sizes[axis + 1] = broadcast ? 1 : outer_sizes[axis];
    strides[axis] =
        broadcast ? round_up(size.columns * element_bytes, 16) : outer_strides[axis] * element_bytes;
  }
  const std::array<cuuint32_t, 4> box_sizes = {static_cast<cuuint32_t>(box.columns),
                                               static_cast<cuuint32_t>(box.rows), 1, 1};
  constexpr std::array<cuuint32_t, 4> kEveryElement = {1, 1, 1, 1};
  check(driver().encode_tensor_map(&map, element_type(matrix.dtype), sizes.size(), matrix.data, sizes.data(),
                                   strides.data(), box_sizes.data(), kEveryElement.data(),
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_over(box.columns * element_bytes),
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing an array to the copy engine");
}

}  // namespace ridgeline::gpu
