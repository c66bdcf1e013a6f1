// Encodes TMA tensor maps, and caches recent ones.
#include "backend/cuda/common/runtime/tensor_map.h"

#include <array>
#include <cstring>
#include <memory>

#include "backend/cuda/common/runtime/driver.h"
#include "core/arithmetic.h"

namespace ridgeline::gpu {
namespace {

constexpr int kWidestSwizzle = 128;

CUtensorMapDataType element_type(Dtype dtype) {
  if (size_of(dtype) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (dtype == Dtype::kInt32) return CU_TENSOR_MAP_DATA_TYPE_INT32;
  if (dtype == Dtype::kFloat32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return dtype == Dtype::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

CUtensorMapSwizzle swizzle_over(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == kWidestSwizzle) return CU_TENSOR_MAP_SWIZZLE_128B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

struct MapAxis {
  int64_t size;
  int64_t stride;  // The stride is 0 if the axis is broadcast.
  int64_t box = 1;
};

// A broadcast axis gets a stride that is legal but never used.
int64_t stride_in_bytes(const MapAxis& axis, const MapAxis& fastest, int element_bytes) {
  return axis.stride == 0 ? round_up(fastest.size * element_bytes, 16) : axis.stride * element_bytes;
}

template <size_t kRank>
void encode_anew(CUtensorMap& map, const Matrix& matrix, int row_pitch, const MapAxis (&axes)[kRank]) {
  const int element_bytes = size_of(matrix.dtype);
  std::array<cuuint64_t, kRank> sizes;
  std::array<cuuint64_t, kRank> strides;
  std::array<cuuint32_t, kRank> box;
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].stride == 0 ? 1 : axes[i].size;
    strides[i] = stride_in_bytes(axes[i], axes[0], element_bytes);
    box[i] = static_cast<cuuint32_t>(axes[i].box);
  }
  constexpr std::array<cuuint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
  check(driver().encode_tensor_map(&map, element_type(matrix.dtype), kRank, matrix.data, sizes.data(),
                                   &strides[1], box.data(), kEveryElement.data(),
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_over(row_pitch),
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing an array to the copy engine");
}

// Encoding takes four times as long as replacing a map's address, so each thread caches some recent maps.
template <size_t kRank>
void encode(CUtensorMap& map, const Matrix& matrix, int row_pitch, const MapAxis (&axes)[kRank]) {
  struct Remembered {
    CUtensorMap map;
    MapAxis axes[kRank];
    int row_pitch;
    Dtype dtype;
  };
  constexpr int kIndexBits = 7;
  thread_local const auto remembered = std::make_unique<Remembered[]>(1 << kIndexBits);

  const auto mixed = static_cast<uint64_t>(axes[0].size + (axes[1].size << 17) + (axes[0].box << 33) +
                                           (axes[1].box << 41) + (axes[2].size << 50));
  Remembered& entry = remembered[mixed * 0x9e3779b97f4a7c15U >> (64 - kIndexBits)];
  if (entry.dtype == matrix.dtype && entry.row_pitch == row_pitch &&
      std::memcmp(entry.axes, axes, sizeof(axes)) == 0) {
    map = entry.map;
    return check(driver().replace_map_address(&map, matrix.data), "describing an array to the copy engine");
  }
  encode_anew(map, matrix, row_pitch, axes);
  entry.map = map;
  std::memcpy(entry.axes, axes, sizeof(axes));
  entry.row_pitch = row_pitch;
  entry.dtype = matrix.dtype;
}

}  // namespace

void encode_tensor_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                       Extent box) {
  encode(map, matrix, box.columns * size_of(matrix.dtype),
         {{size.columns, 1, box.columns},
          {size.rows, matrix.row_stride, box.rows},
          {batch_sizes.inner, matrix.batch_strides.inner},
          {batch_sizes.outer, matrix.batch_strides.outer}});
}

void encode_dense_map(CUtensorMap& map, Matrix matrix, Extent size, BatchIndex batch_sizes, Extent box) {
  if (matrix.dtype == Dtype::kFloat32) matrix.dtype = Dtype::kInt32;
  encode(map, matrix, 0,
         {{size.columns, 1, box.columns},
          {size.rows, matrix.row_stride, box.rows},
          {batch_sizes.inner, matrix.batch_strides.inner},
          {batch_sizes.outer, matrix.batch_strides.outer}});
}

void encode_run_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes, Extent box,
                    int boxes) {
  encode(map, matrix, box.columns * size_of(matrix.dtype),
         {{box.columns, 1, box.columns},
          {size.rows, matrix.row_stride, box.rows},
          {size.columns / box.columns, box.columns, boxes},
          {batch_sizes.inner, matrix.batch_strides.inner},
          {batch_sizes.outer, matrix.batch_strides.outer}});
}

void encode_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                     Extent box) {
  encode(map, matrix, kWidestSwizzle,
         {{size.columns, 1, box.columns},
          {size.rows, matrix.row_stride, box.rows},
          {batch_sizes.inner, matrix.batch_strides.inner},
          {batch_sizes.outer, matrix.batch_strides.outer}});
}

void encode_interleaved_atom_map(CUtensorMap& map, const Matrix& matrix, Extent size, BatchIndex batch_sizes,
                                 Extent box, int matrices) {
  encode(map, matrix, kWidestSwizzle,
         {{size.columns, 1, box.columns},
          {batch_sizes.inner, matrix.batch_strides.inner, matrices},
          {size.rows, matrix.row_stride, box.rows},
          {batch_sizes.outer, matrix.batch_strides.outer}});
}

void encode_patch_map(CUtensorMap& map, const Windows& images, int side) {
  const Matrix& x = images.x;
  encode(map, x, kWidestSwizzle,
         {{images.channels, 1, kWidestSwizzle / size_of(x.dtype)},
          {images.along_w.input, x.row_stride, side},
          {images.along_h.input, x.batch_strides.inner, side},
          {images.input_images(), x.batch_strides.outer}});
}

void encode_window_map(CUtensorMap& map, const Windows& windows, int box_windows) {
  const Matrix& x = windows.x;
  const int element_bytes = size_of(x.dtype);
  const WindowAxis& along_h = windows.along_h;
  const WindowAxis& along_w = windows.along_w;
  const MapAxis axes[] = {{windows.groups * windows.channels, 1},
                          {along_w.input, x.row_stride, along_w.stride},
                          {along_h.input, x.batch_strides.inner, along_h.stride},
                          {windows.input_images(), x.batch_strides.outer}};
  std::array<cuuint64_t, 4> sizes;
  std::array<cuuint64_t, 4> strides;
  std::array<cuuint32_t, 4> steps;
  for (size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = axes[i].size;
    strides[i] = stride_in_bytes(axes[i], axes[0], element_bytes);
    steps[i] = static_cast<cuuint32_t>(axes[i].box);
  }
  // Both corners list the fastest axis first, whatever the driver's manual suggests.
  const int first[] = {static_cast<int>(-along_w.padding), static_cast<int>(-along_h.padding)};
  const int last[] = {static_cast<int>(along_w.last_from_end()), static_cast<int>(along_h.last_from_end())};
  check(driver().encode_window_map(&map, element_type(x.dtype), sizes.size(), x.data, sizes.data(),
                                   &strides[1], first, last, kWidestSwizzle / element_bytes, box_windows,
                                   steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_over(kWidestSwizzle),
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing images to the copy engine");
}

}  // namespace ridgeline::gpu
