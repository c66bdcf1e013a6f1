// Emulated mbarriers and asynchronous copies (TMA and cp.async). A destination holds NaN from the moment a
// load is issued, and a source is read as late as the hardware may read it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace ridgeline::emulator {

void initialise_barrier(uint32_t barrier, int arrivals);
void update_barrier(uint32_t barrier, int arrivals, int expected_bytes);
void wait_for_barrier(uint32_t barrier, uint32_t parity);

// The emulator's contents of a CUtensorMap.
struct TensorMap {
  std::byte* data;
  std::array<uint32_t, 5> sizes;
  std::array<uint64_t, 5> strides;  // In bytes.
  std::array<uint32_t, 5> box;
  uint32_t swizzle_bytes;
  bool rounds_to_tf32;
  // The rest describe an im2col map, along W and then H. Its box is {channels, windows}.
  bool has_windows;
  std::array<int16_t, 2> first_start;
  std::array<int16_t, 2> last_start_from_end;
  std::array<uint8_t, 2> steps;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

inline uint32_t swizzled(uint32_t address, uint32_t span) { return address ^ ((address >> 3) & (span - 16)); }

using Corner = std::array<int, 5>;
using Im2colOffset = std::array<int, 2>;
void load_box(uint32_t destination, const CUtensorMap& map, Corner corner, uint32_t barrier,
              std::optional<Im2colOffset> filter_pos = {});
void store_box(const CUtensorMap& map, Corner corner, uint32_t source);
void commit_stores();
void wait_for_stores(size_t groups_still_pending);

// Emulates cp.async, which reads `bytes` and fills up to `size` with zeros.
void copy_async(uint32_t destination, const void* source, int size, int bytes);
void commit_copies();
void wait_for_copies(size_t groups_still_pending);
void arrive_after_copies(uint32_t barrier);

}  // namespace ridgeline::emulator
