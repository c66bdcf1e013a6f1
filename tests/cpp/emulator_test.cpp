// The emulator must notice the mistakes that it is there to find.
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

}  // namespace
}  // namespace ridgeline
