// Stands in for every header of src/backend/cuda/common/ptx, and for <cuda/ptx>. Those say what each function
// does.
#pragma once

#include <cstring>

#include "core/activation.h"
#include "core/narrow.h"
#include "emulator/builtins.h"
#include "emulator/copies.h"
#include "emulator/proxies.h"
#include "emulator/tensor_core.h"

namespace ridgeline::ptx {

// execution.cuh
inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }
inline int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }
inline bool elect_one() {
  emulator::exchange("elect", 0);
  return lane_index() == 0;
}
inline bool any_lane(bool flag) { return __ballot_sync(~0U, flag) != 0; }
inline uint32_t keep(uint32_t value) { return __shfl_sync(~0U, value, lane_index()); }
inline uint32_t keep_uniform(uint32_t value) { return __shfl_sync(~0U, value, 0); }
inline uint32_t keep_constant(uint32_t value) { return keep(value); }
inline uint32_t zero_from(uint32_t /*value*/) { return 0; }
inline float opaque_copy(float value) { return value; }
inline const std::byte* opaque_copy(const std::byte* address) { return address; }
inline void named_barrier_sync(int id, int threads) { emulator::block_barrier(id, threads, true); }
inline bool named_barrier_any(int id, int threads, bool flag) {
  static bool any_by_rank[8][16];
  bool& any = any_by_rank[emulator::place().rank][id];
  any = false;
  named_barrier_sync(id, threads);
  any |= flag;
  named_barrier_sync(id, threads);
  const bool result = any;
  named_barrier_sync(id, threads);
  return result;
}
inline void named_barrier_arrive(int id, int threads) { emulator::block_barrier(id, threads, false); }
template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}
inline void wait_for_previous_kernel() {}
inline void allow_next_kernel() {}

// fp8.cuh, global_memory.cuh and math.cuh
template <Dtype kDtype>
uint16_t round_fp8_pair(float low, float high) {
  using Format = std::conditional_t<kDtype == Dtype::kFloat8E4m3, E4m3, E5m2>;
  return Format::round(low) | Format::round(high) << 8;
}
inline uint32_t upcast_e4m3_pair_to_float16(uint16_t pair) {
  return round_to_float16(E4m3::upcast(pair % 256)) | round_to_float16(E4m3::upcast(pair / 256)) << 16;
}
template <class Bits>
Bits load_evict_first(const std::byte* address) {
  return read_at<Bits>(address);
}
inline void prefetch(const void* /*address*/) {}
inline void load_once(const std::byte* address, uint32_t (&words)[2]) {
  std::memcpy(words, address, sizeof(words));
}
inline void load_once(const std::byte* address, uint32_t (&words)[4]) {
  std::memcpy(words, address, sizeof(words));
}
using FastMath = LibraryMath;
struct BranchlessRoots {
  static float root_of_normal(float x) { return std::sqrt(x); }
};
inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if ((selector >> 4 * i & 8) == 0) continue;
    bytes = (bytes >> 8 * i & 0x80) != 0 ? bytes | 0xffU << 8 * i : bytes & ~(0xffU << 8 * i);
  }
  return bytes;
}
template <Dtype kDtype>
uint32_t round_pair(float low, float high) {
  return round_to(low, kDtype) | round_to(high, kDtype) << 16;
}
inline uint32_t add_byte_products(uint32_t x, uint32_t y, uint32_t addend) {
  for (int shift = 0; shift < 32; shift += 8) addend += (x >> shift & 0xff) * (y >> shift & 0xff);
  return addend;
}
inline uint32_t half_byte_products(uint32_t x, uint32_t y) {
  return (x & 0xffff) * (y & 0xff) + (x >> 16) * (y >> 8 & 0xff);
}
inline uint32_t mask_and_set(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
inline uint32_t add_bfloat16_pairs(uint32_t x, uint32_t y) {
  return round_pair<Dtype::kBfloat16>(upcast_bfloat16(x) + upcast_bfloat16(y),
                                      upcast_bfloat16(x >> 16) + upcast_bfloat16(y >> 16));
}

// shared_memory.cuh
inline std::byte* dynamic_shared_memory() { return emulator::own_shared_memory(); }
inline uint32_t shared_address(const void* pointer) { return emulator::shared_address_of(pointer); }
inline uint32_t address_in_block(const void* pointer, int rank) {
  return emulator::in_block(shared_address(pointer), rank);
}
inline std::byte* aligned_at(uint32_t address, size_t bytes) {
  emulator::require(address % bytes == 0, "an address in shared memory is misaligned");
  return emulator::shared_at(address, bytes);
}
inline std::byte* accessed_at(emulator::Access access, uint32_t address, size_t bytes) {
  std::byte* shared = aligned_at(address, bytes);
  emulator::note_generic_access(access, shared, emulator::own_warp());
  return shared;
}
template <class T>
T load_shared(uint32_t address) {
  return read_at<T>(accessed_at(emulator::Access::kRead, address, sizeof(T)));
}
inline void arrive_remotely(uint32_t barrier) { emulator::update_barrier(barrier, 1, 0); }
inline void send(uint32_t address, uint32_t barrier, float x, float y, float z, float w) {
  emulator::defer([=] {
    write_at(aligned_at(address, sizeof(float4)), float4{x, y, z, w});
    emulator::update_barrier(barrier, 0, -int{sizeof(float4)});
  });
}
inline uint32_t load_byte(uint32_t address) { return load_shared<uint8_t>(address); }
inline uint32_t load_16_bits(uint32_t address) { return load_shared<uint16_t>(address); }
inline uint32_t load_word(uint32_t address) { return load_shared<uint32_t>(address); }
inline uint4 load_16_bytes(uint32_t address) { return load_shared<uint4>(address); }
inline void copy_word(void* destination, const void* source, int bytes = 4) {
  emulator::copy_async(shared_address(destination), source, 4, bytes);
}
inline void copy_16_bytes(uint32_t destination, const void* source, int bytes = 16) {
  emulator::copy_async(destination, source, 16, bytes);
}
inline void arrive_after_copied_words(uint64_t* barrier) {
  emulator::arrive_after_copies(shared_address(barrier));
}
inline void commit_copied_words() { emulator::commit_copies(); }
template <int kGroupsStillPending>
void wait_for_copied_words() {
  emulator::wait_for_copies(kGroupsStillPending);
}
inline void wait_for_copied_words() {
  commit_copied_words();
  wait_for_copied_words<0>();
}

// Calls move(matrix, at) for four matrices, where at(row, column) is the address of one of the matrix's
// values.
template <class Move>
void move_matrices(emulator::Access access, uint32_t address, Move&& move) {
  const emulator::LaneValues& rows = emulator::exchange("ldmatrix or stmatrix", address);
  for (int matrix = 0; matrix < 4; ++matrix)
    move(matrix,
         [&](int row, int column) { return accessed_at(access, rows[8 * matrix + row], 16) + 2 * column; });
  emulator::exchange("ldmatrix or stmatrix", 0);
}
inline void store_matrices(uint32_t address, const uint32_t (&pairs)[4]) {
  const int lane = lane_index();
  move_matrices(emulator::Access::kWrite, address,
                [&](int i, auto at) { write_at(at(lane / 4, lane % 4 * 2), pairs[i]); });
}
inline void store_matrices_transposed(uint32_t address, const uint32_t (&pairs)[4]) {
  const int lane = lane_index();
  move_matrices(emulator::Access::kWrite, address, [&](int i, auto at) {
    for (int half = 0; half < 2; ++half)
      write_at(at(lane % 4 * 2 + half, lane / 4), static_cast<uint16_t>(pairs[i] >> 16 * half));
  });
}
inline void load_matrices(uint32_t address, uint32_t (&pairs)[4]) {
  const int lane = lane_index();
  move_matrices(emulator::Access::kRead, address,
                [&](int i, auto at) { pairs[i] = read_at<uint32_t>(at(lane / 4, lane % 4 * 2)); });
}
inline void load_matrices_transposed(uint32_t address, uint32_t (&pairs)[4]) {
  const int lane = lane_index();
  move_matrices(emulator::Access::kRead, address, [&](int i, auto at) {
    pairs[i] = read_at<uint16_t>(at(lane % 4 * 2, lane / 4)) |
               uint32_t{read_at<uint16_t>(at(lane % 4 * 2 + 1, lane / 4))} << 16;
  });
}

// tma.cuh
struct BoxCorner {
  int x;
  int y;
  int z;
  int w;
};
enum class L2Policy : uint8_t { kNone, kEvictFirst };
inline void prefetch_tensor_map(const CUtensorMap& /*map*/) {}
inline void tma_prefetch(const CUtensorMap& /*map*/, BoxCorner /*at*/) {}
inline void tma_multicast(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier,
                          L2Policy /*policy*/, uint16_t blocks) {
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    emulator::load_box(address_in_block(destination, rank), map, {at.x, at.y, at.z, at.w},
                       address_in_block(barrier, rank));
  }
}
inline void tma_load(void* destination, const CUtensorMap& map, BoxCorner at, uint64_t* barrier,
                     L2Policy policy = L2Policy::kNone) {
  tma_multicast(destination, map, at, barrier, policy, 1 << emulator::place().rank);
}
struct Im2colOffset {
  uint16_t along_w;
  uint16_t along_h;
};
inline void tma_multicast_windows(void* destination, const CUtensorMap& map, BoxCorner at,
                                  Im2colOffset filter_pos, uint64_t* barrier, uint16_t blocks) {
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    emulator::load_box(address_in_block(destination, rank), map, {at.x, at.y, at.z, at.w},
                       address_in_block(barrier, rank),
                       emulator::Im2colOffset{filter_pos.along_w, filter_pos.along_h});
  }
}
inline void tma_load_windows(void* destination, const CUtensorMap& map, BoxCorner at, Im2colOffset filter_pos,
                             uint64_t* barrier) {
  tma_multicast_windows(destination, map, at, filter_pos, barrier, 1 << emulator::place().rank);
}
inline void tma_store(const CUtensorMap& map, BoxCorner at, const void* source) {
  emulator::store_box(map, {at.x, at.y, at.z, at.w}, shared_address(source));
}
inline void tma_store_run(const CUtensorMap& map, BoxCorner at, const void* source, L2Policy /*policy*/) {
  emulator::store_box(map, {0, at.y, at.x, at.z, at.w}, shared_address(source));
}

// mma.cuh and pairs.cuh
inline constexpr uint32_t kBothHalves = 0x00010001;
template <Dtype kDtype>
void warp_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t first_b, uint32_t second_b) {
  constexpr int kPerLane = 8 / size_of(kDtype);
  const auto of_lanes = [](uint32_t first, uint32_t second) -> emulator::LaneValues {
    return emulator::exchange("mma", first | uint64_t{second} << 32);
  };
  const emulator::LaneValues rows[] = {of_lanes(a[0], a[2]), of_lanes(a[1], a[3])};
  const emulator::LaneValues columns = of_lanes(first_b, second_b);
  const int lane = lane_index();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 4 * kPerLane; ++k) {
      const auto value = [&](const emulator::LaneValues& values, int row) {
        return upcast(values[4 * row + k / kPerLane] >> k % kPerLane * bits_of(kDtype), kDtype);
      };
      d[i] += value(rows[i / 2], lane / 4) * value(columns, lane % 4 * 2 + i % 2);
    }
  }
}
inline uint32_t round_to_tf32(uint32_t bits) {
  return std::isnan(same_bits<float>(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffU;
}
template <Dtype kDtype>
uint32_t multiply_add_pairs(uint32_t x, uint32_t factor, uint32_t addend) {
  const auto at = [&](int shift) {
    return std::fma(upcast(x >> shift, kDtype), upcast(factor >> shift, kDtype),
                    upcast(addend >> shift, kDtype));
  };
  return round_pair<kDtype>(at(0), at(16));
}

// wgmma.cuh
template <Dtype kDtype, int kWidth>
struct Wgmma {
  template <bool kTransposeA, bool kTransposeB>
  static void issue(float (&d)[kWidth / 2], uint64_t a, uint64_t b, bool accumulate) {
    constexpr bool kCanTranspose = size_of(kDtype) == 2;
    emulator::issue_mma({kDtype,
                         kWidth,
                         d,
                         {a, kCanTranspose && kTransposeA},
                         {b, kCanTranspose && kTransposeB},
                         accumulate});
  }
};
template <Dtype kDtype, int kWidth>
struct RegisterWgmma {
  template <bool kTransposeB = false>
  static void issue(float (&d)[kWidth / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    emulator::issue_mma(
        {kDtype, kWidth, d, {.registers = {a[0], a[1], a[2], a[3]}}, {b, kTransposeB}, accumulate});
  }
};
inline uint32_t tile_origin(uint32_t shared_address, uint32_t atom_bytes) {
  return (atom_bytes / 16 << 16) | (shared_address % (1 << 18) / 16);
}
inline uint32_t advanced(uint32_t origin, uint32_t bytes) { return origin + bytes / 16; }
inline uint64_t swizzled_descriptor(uint32_t origin) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | origin;
}
inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit_mmas(); }
template <int kStillPending>
void wgmma_wait() {
  emulator::wait_for_mmas(kStillPending);
}
template <class T, int kCount>
void pin_registers(T (& /*values*/)[kCount]) {}
template <class T, int kCount>
void discard_registers(T (&values)[kCount]) {
  std::memset(values, 0xff, sizeof(values));
}

}  // namespace ridgeline::ptx

// NOLINTBEGIN(readability-identifier-naming)
namespace cuda::ptx {

// Memory is sequentially consistent here, so scopes and most fences mean nothing.
enum Qualifier : uint8_t { sem_relaxed, sem_release, scope_cta, scope_cluster, space_shared };
template <int kValue>
using n32_t = std::integral_constant<int, kValue>;

inline void mbarrier_init(uint64_t* barrier, int arrivals) {
  ridgeline::emulator::initialise_barrier(ridgeline::ptx::shared_address(barrier), arrivals);
}
inline void mbarrier_arrive_expect_tx(Qualifier, Qualifier, Qualifier, uint64_t* barrier, uint32_t bytes) {
  ridgeline::emulator::update_barrier(ridgeline::ptx::shared_address(barrier), 1, static_cast<int>(bytes));
}
inline void mbarrier_arrive(uint64_t* barrier) { mbarrier_arrive_expect_tx({}, {}, {}, barrier, 0); }
inline bool mbarrier_try_wait_parity(uint64_t* barrier, uint32_t parity) {
  ridgeline::emulator::wait_for_barrier(ridgeline::ptx::shared_address(barrier), parity);
  return true;
}
inline void fence_mbarrier_init(Qualifier, Qualifier) {}
inline void fence_proxy_async(Qualifier) { ridgeline::emulator::fence_async_proxy(); }
inline void barrier_cluster_arrive(Qualifier) {}
inline void barrier_cluster_wait() { ridgeline::emulator::cluster_barrier(); }
inline void cp_async_bulk_commit_group() { ridgeline::emulator::commit_stores(); }
inline void cp_async_bulk_wait_group_read(int groups) { ridgeline::emulator::wait_for_stores(groups); }

}  // namespace cuda::ptx
// NOLINTEND(readability-identifier-naming)
