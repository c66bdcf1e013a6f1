// Memory on a WebGPU device, through the C ABI and the C++ API.
#include "ridgeline/device.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "array.h"

namespace {

using ridgeline::DeviceBuffer;
using ridgeline::kWebGpu;
using Values = std::vector<float>;

TEST(DeviceMemory, TheCpuHasNone) {
  void* handle = nullptr;
  EXPECT_NE(rl_device_allocate({kDLCPU, 0}, 16, &handle), RL_OK);
  EXPECT_EQ(handle, nullptr);
}

class WebGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("RIDGELINE_WEBGPU_LIBRARY") == nullptr)
      GTEST_SKIP() << "RIDGELINE_WEBGPU_LIBRARY must name wgpu-native or Dawn";
  }
};

TEST_F(WebGpu, MultipliesMatricesAtOffsetsInOneBuffer) {
  Values values{1, 2, 3, 4, 5, 6, 7, 8};
  const DeviceBuffer operands(kWebGpu, 32);
  const DeviceBuffer result(kWebGpu, 16);
  operands.copy_from(values.data(), 32);
  Array a{values.data(), {2, 2}};
  Array b{values.data(), {2, 2}};
  Array out{values.data(), {2, 2}};
  a.device = b.device = out.device = kWebGpu;
  a.data = b.data = operands.handle();
  b.byte_offset = 16;
  out.data = result.handle();
  ridgeline::Context context;
  ridgeline::matmul(context, out, a, b);
  Values product(4);
  result.copy_to(product.data(), 16);
  EXPECT_EQ(product, (Values{19, 22, 43, 50}));
}

TEST_F(WebGpu, RefusesACopyBeyondTheBuffer) {
  const DeviceBuffer buffer(kWebGpu, 16);
  Values values(1 << 16);
  EXPECT_THROW(buffer.copy_from(values.data(), values.size() * 4), ridgeline::Error);
  EXPECT_THROW(buffer.copy_to(values.data(), values.size() * 4), ridgeline::Error);
}

}  // namespace
