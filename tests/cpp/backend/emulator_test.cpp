// Tests that the GPU emulator notices the mistakes that it is there to find.
#include <gtest/gtest.h>

#include "emulator/instructions.h"

namespace ridgeline {
namespace {

constexpr int kSharedBytes = 1024;

std::string error_of(std::function<void()> body) {
  return emulator::run({dim3(1), 2 * emulator::kLanes, 1, kSharedBytes, std::move(body)});
}

uint64_t* barrier_counting(int arrivals) {
  auto* barrier = reinterpret_cast<uint64_t*>(ptx::dynamic_shared_memory());
  if (threadIdx.x == 0) cuda::ptx::mbarrier_init(barrier, arrivals);
  __syncthreads();
  return barrier;
}

TEST(Emulator, FindsABarrierThatCountsTooManyArrivals) {
  const auto meet = [](int arrivals) {
    return error_of([arrivals] {
      uint64_t* barrier = barrier_counting(arrivals);
      cuda::ptx::mbarrier_arrive(barrier);
      cuda::ptx::mbarrier_try_wait_parity(barrier, 0);
    });
  };
  EXPECT_EQ(meet(2 * emulator::kLanes), "");
  EXPECT_TRUE(meet(2 * emulator::kLanes + 1).starts_with("deadlock"));
}

TEST(Emulator, FindsDivergenceAndBadAddresses) {
  EXPECT_TRUE(error_of([] {
                if (threadIdx.x % 2 == 0) return __syncwarp();
                ptx::keep_uniform(0);
              }).ends_with("diverged"));
  EXPECT_TRUE(error_of([] {
                ptx::load_16_bytes(ptx::shared_address(ptx::dynamic_shared_memory()) + kSharedBytes);
              }).ends_with("outside shared memory"));
}

TEST(Emulator, ACopyLandsOnlyWhenItIsWaitedFor) {
  const uint32_t source = 7;
  EXPECT_EQ(error_of([&] {
              std::byte* own = ptx::dynamic_shared_memory() + sizeof(source) * threadIdx.x;
              ptx::copy_word(own, &source);
              EXPECT_NE(read_at<uint32_t>(own), source);
              ptx::wait_for_copied_words();
              EXPECT_EQ(read_at<uint32_t>(own), source);
            }),
            "");
}

enum class Fence : uint8_t { kNone, kInFirstWarp, kInSecondWarp };

// The first warp touches the start of shared memory, and after a barrier the second has TMA copy it.
std::string error_of_handover(void (*touch)(uint32_t), emulator::Access copy, Fence fence) {
  alignas(16) std::array<std::byte, 128> global{};
  const emulator::TensorMap row{global.data(), {128, 1, 1, 1, 1}, {1}, {128, 1, 1, 1, 1}, 128};
  CUtensorMap map{};
  std::memcpy(&map, &row, sizeof(row));
  return error_of([&] {
    std::byte* shared = ptx::dynamic_shared_memory();
    auto* barrier = reinterpret_cast<uint64_t*>(shared + global.size());
    const bool first = threadIdx.x < emulator::kLanes;
    if (first) touch(ptx::shared_address(shared));
    if (first && fence == Fence::kInFirstWarp) cuda::ptx::fence_proxy_async({});
    __syncthreads();
    if (threadIdx.x != emulator::kLanes) return;
    if (fence == Fence::kInSecondWarp) cuda::ptx::fence_proxy_async({});
    if (copy == emulator::Access::kRead) {
      ptx::tma_store(map, {}, shared);
      cuda::ptx::cp_async_bulk_commit_group();
      cuda::ptx::cp_async_bulk_wait_group_read(0);
    } else {
      cuda::ptx::mbarrier_init(barrier, 1);
      cuda::ptx::mbarrier_arrive_expect_tx({}, {}, {}, barrier, global.size());
      ptx::tma_load(shared, map, {}, barrier);
      cuda::ptx::mbarrier_try_wait_parity(barrier, 0);
    }
  });
}

TEST(Emulator, FindsAMissingProxyFence) {
  using enum emulator::Access;
  const auto read = [](uint32_t address) { ptx::load_word(address); };
  const auto write = [](uint32_t address) { ptx::store_matrices(address, {}); };
  EXPECT_TRUE(error_of_handover(read, kWrite, Fence::kNone).ends_with("no proxy fence"));
  EXPECT_TRUE(error_of_handover(write, kRead, Fence::kNone).ends_with("no proxy fence"));
  EXPECT_EQ(error_of_handover(read, kRead, Fence::kNone), "");
  for (const Fence fence : {Fence::kInFirstWarp, Fence::kInSecondWarp}) {
    EXPECT_EQ(error_of_handover(read, kWrite, fence), "");
    EXPECT_EQ(error_of_handover(write, kRead, fence), "");
  }
}

}  // namespace
}  // namespace ridgeline
