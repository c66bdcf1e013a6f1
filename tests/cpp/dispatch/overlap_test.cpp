// The overlap checks against listing every byte.
#include "dispatch/overlap.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace ridgeline {
namespace {

std::array<std::byte, 4096> memory;

Tensor draw_tensor(std::mt19937& random) {
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  Tensor tensor{.data = memory.data() + draw(2000, 2100),
                .dtype = draw(0, 1) == 0 ? Dtype::kFloat16 : Dtype::kFloat32};
  for (int axes = draw(0, 3); axes > 0; --axes) {
    tensor.shape.push_back(draw(0, 20) == 0 ? 0 : draw(1, 5));
    tensor.strides.push_back(draw(-15, 15));
  }
  return tensor;
}

std::multiset<const std::byte*> bytes_of(const Tensor& tensor) {
  std::vector<const std::byte*> bytes{tensor.data};
  const auto repeat = [&](int64_t count, int64_t step) {
    std::vector<const std::byte*> longer;
    for (const std::byte* start : bytes) {
      for (int64_t i = 0; i < count; ++i) longer.push_back(start + i * step);
    }
    bytes = std::move(longer);
  };
  repeat(size_of(tensor.dtype), 1);
  for (int axis = 0; axis < tensor.rank(); ++axis)
    repeat(tensor.shape[axis], tensor.strides[axis] * size_of(tensor.dtype));
  return {bytes.begin(), bytes.end()};
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const Tensor first = draw_tensor(random);
    const Tensor second = draw_tensor(random);
    const auto bytes = bytes_of(first);
    const bool shared =
        std::ranges::any_of(bytes_of(second), [&](const std::byte* byte) { return bytes.contains(byte); });
    ASSERT_EQ(overlap(first, second), shared) << "trial " << trial;
    ASSERT_EQ(overlaps_itself(first), std::ranges::adjacent_find(bytes) != bytes.end()) << "trial " << trial;
  }
}

TEST(Overlap, ColumnBlocksOfAHugeMatrixAreApart) {
  const Tensor left{.data = memory.data(), .shape = {1 << 24, 256}, .strides = {512, 1}};
  Tensor right = left;
  right.data += 256 * sizeof(float);
  EXPECT_FALSE(overlap(left, right));
  right.data -= sizeof(float);
  EXPECT_TRUE(overlap(left, right));
}

}  // namespace
}  // namespace ridgeline
