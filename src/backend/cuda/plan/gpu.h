// What planning needs to know about a GPU.
#pragma once

#include <array>
#include <cstdint>

namespace ridgeline {

inline constexpr int kMaxClusterSize = 8;
inline constexpr int kHopperSharedBytes = 232448;
// The most that each of two blocks on one SM can have: the driver takes 1 KB for every block.
inline constexpr int kHalfSharedBytes = (kHopperSharedBytes - 1024) / 2;
// The shared memory that a block may have on every card from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

struct Gpu {
  bool hopper = false;
  int sm_count = 0;
  int64_t l2_bytes = 0;
  double bytes_per_second = 0;  // The memory's nominal rate.
  // How many clusters of each size run at once, at one block an SM. A cluster cannot span two GPCs, whose
  // sizes vary from card to card, so this is less than sm_count / size.
  std::array<int, kMaxClusterSize + 1> resident_clusters{};

  bool operator==(const Gpu&) const = default;
};

constexpr int usable_sms(const Gpu& gpu, int requested) {
  return requested > 0 && requested < gpu.sm_count ? requested : gpu.sm_count;
}

// The properties of an H100, for planning with no card at hand.
inline constexpr Gpu kH100{.hopper = true,
                           .sm_count = 132,
                           .l2_bytes = 50 << 20,
                           .bytes_per_second = 3.352e12,
                           .resident_clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

}  // namespace ridgeline
