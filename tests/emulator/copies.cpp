// Emulates mbarriers, TMA and cp.async.
#include "emulator/copies.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/dtype.h"
#include "emulator/pending.h"
#include "emulator/proxies.h"

namespace ridgeline::emulator {
namespace {

constexpr int kPoison = 0xff;
constexpr uint32_t kUnitBytes = 16;

struct BarrierState {
  int32_t bytes : 31;
  uint32_t phase : 1;
  int16_t awaited;
  int16_t arrivals;  // This is negative in poisoned memory, where no barrier has been initialised.
};

BarrierState& barrier_at(uint32_t address) {
  require(address % sizeof(BarrierState) == 0, "a barrier is misaligned");
  return *reinterpret_cast<BarrierState*>(shared_at(address, sizeof(BarrierState)));
}

struct Box {
  TensorMap map;
  Corner corner;
  uint32_t address;
  Im2colOffset filter_pos;

  Box(const CUtensorMap& encoded, Corner at, uint32_t in_shared, std::optional<Im2colOffset> of_windows = {})
      : corner(at), address(in_shared), filter_pos(of_windows.value_or(Im2colOffset{})) {
    std::memcpy(&map, &encoded, sizeof(map));
    require(map.strides[0] >= 1 && map.strides[0] <= 4, "a tensor map was never encoded");
    require(address % 128 == 0, "a box is misaligned in shared memory");
    require(corner[0] * map.strides[0] % kUnitBytes == 0, "a box is misaligned in global memory");
    require(map.has_windows == of_windows.has_value(), "a copy's mode is not its tensor map's");
    for (int side = 0; side < 2 && map.has_windows; ++side)
      require(corner[side + 1] >= map.first_start[side] && corner[side + 1] <= last_start(side),
              "a window starts out of bounds");
  }

  int last_start(int side) const {
    return static_cast<int>(map.sizes[side + 1]) - 1 + map.last_start_from_end[side];
  }

  Corner position_of(uint32_t row) const {
    Corner at = corner;
    for (uint32_t axis = 1; axis < at.size(); ++axis) {
      uint32_t period = axis == 3 && map.has_windows ? UINT32_MAX : map.box[axis];
      int step = 1;
      if (const int side = static_cast<int>(axis) - 1; map.has_windows && side < 2) {
        step = map.steps[side];
        period = (last_start(side) - map.first_start[side]) / step + 1;
        row += (corner[axis] - map.first_start[side]) / step;
        at[axis] = map.first_start[side] + filter_pos[side];
      }
      at[axis] += static_cast<int>(row % period) * step;
      row /= period;
    }
    return at;
  }

  uint32_t row_bytes() const { return map.box[0] * map.strides[0]; }
  uint32_t rows() const { return map.box[1] * map.box[2] * map.box[3] * map.box[4]; }

  // Calls visit(shared address, global address, bytes inside the array) for each 16-byte unit of the box.
  template <class Visit>
  void for_each_unit(Visit&& visit) const {
    const uint32_t pitch = std::max(map.swizzle_bytes, row_bytes());
    require(corner[0] * map.strides[0] % kUnitBytes == 0, "a box starts inside a unit of 16 bytes");
    std::byte* shared = shared_at(address, size_t{rows()} * pitch);
    for (uint32_t row = 0; row < rows(); ++row) {
      int64_t offset = 0;
      bool inside = corner[0] >= 0;
      const Corner position = position_of(row);
      for (uint32_t axis = 1; axis < corner.size(); ++axis) {
        const int64_t index = position[axis];
        inside = inside && index >= 0 && index < map.sizes[axis];
        offset += index * map.strides[axis];
      }
      for (uint32_t unit = 0; unit < row_bytes(); unit += kUnitBytes) {
        const int64_t along = corner[0] * map.strides[0] + unit;
        const auto left = static_cast<int64_t>(map.sizes[0] * map.strides[0] - along);
        visit(shared + (int64_t{swizzled(address + row * pitch + unit, map.swizzle_bytes)} - address),
              map.data + offset + along, inside ? std::clamp<int64_t>(left, 0, kUnitBytes) : 0);
      }
    }
  }
};

void round_to_tf32(std::byte* unit) {
  for (uint32_t i = 0; i < kUnitBytes; i += sizeof(float)) {
    const auto bits = read_at<uint32_t>(unit + i);
    const bool special = (bits & 0x7f800000U) == 0x7f800000U;
    write_at(unit + i, special ? bits : (bits + 0xfffU + (bits >> 13 & 1U)) & ~0x1fffU);
  }
}

Pending& stores() {
  static PendingByThread all;
  return *all.own([](Pending& left) { require(left.empty(), "exited before its stores were read"); });
}

PendingByThread& copies() {
  static PendingByThread all;
  return all;
}

}  // namespace

void initialise_barrier(uint32_t barrier, int arrivals) {
  require(arrivals > 0, "a barrier counts no arrivals");
  barrier_at(barrier) = {0, 0, static_cast<int16_t>(arrivals), static_cast<int16_t>(arrivals)};
}

void update_barrier(uint32_t barrier, int arrivals, int expected_bytes) {
  BarrierState& state = barrier_at(barrier);
  require(state.arrivals > 0, "a barrier was never initialised");
  require(state.awaited >= arrivals, "a barrier has more arrivals than it counts");
  state.awaited -= arrivals;
  state.bytes += expected_bytes;
  if (state.awaited > 0 || state.bytes != 0) return;
  state.awaited = state.arrivals;
  state.phase ^= 1U;
}

void wait_for_barrier(uint32_t barrier, uint32_t parity) {
  const BarrierState& state = barrier_at(barrier);
  require(state.arrivals > 0, "a barrier was never initialised");
  wait_until("a barrier in shared memory", [&state, parity] { return state.phase != parity; });
}

void load_box(uint32_t destination, const CUtensorMap& map, Corner corner, uint32_t barrier,
              std::optional<Im2colOffset> filter_pos) {
  const Box box(map, corner, destination, filter_pos);
  box.for_each_unit([](std::byte* shared, auto... /*source*/) {
    check_async_access(Access::kWrite, shared);
    std::memset(shared, kPoison, kUnitBytes);
  });
  defer([box, barrier] {
    box.for_each_unit([&](std::byte* shared, const std::byte* global, int64_t bytes) {
      std::memset(shared, 0, kUnitBytes);
      if (bytes > 0) std::memcpy(shared, global, bytes);
      if (box.map.rounds_to_tf32) round_to_tf32(shared);
    });
    update_barrier(barrier, 0, -static_cast<int>(box.rows() * box.row_bytes()));
  });
}

void store_box(const CUtensorMap& map, Corner corner, uint32_t source) {
  const Box box(map, corner, source);
  box.for_each_unit(
      [](const std::byte* shared, auto... /*destination*/) { check_async_access(Access::kRead, shared); });
  stores().add([box] {
    box.for_each_unit([](const std::byte* shared, std::byte* global, int64_t bytes) {
      if (bytes > 0) std::memcpy(global, shared, bytes);
    });
  });
}

void commit_stores() { stores().commit(); }
void wait_for_stores(size_t groups_still_pending) { stores().finish_all_but(groups_still_pending); }

void copy_async(uint32_t destination, const void* source, int size, int bytes) {
  require(destination % size == 0 && reinterpret_cast<uintptr_t>(source) % size == 0, "a copy is misaligned");
  require(bytes >= 0 && bytes <= size, "a copy reads more than it writes");
  std::memset(shared_at(destination, size), kPoison, size);
  copies().own()->add([=, warp = own_warp()] {
    std::byte* shared = shared_at(destination, size);
    note_generic_access(Access::kWrite, shared, warp);
    std::memset(shared, 0, size);
    if (bytes > 0) std::memcpy(shared, source, bytes);
  });
}

void commit_copies() { copies().own()->commit(); }
void wait_for_copies(size_t groups_still_pending) { copies().own()->finish_all_but(groups_still_pending); }

void arrive_after_copies(uint32_t barrier) {
  const std::shared_ptr<Pending> pending = copies().own();
  pending->add([barrier] { update_barrier(barrier, 1, 0); });
  defer([pending, end = pending->added()] { pending->finish_first(end); });
}

}  // namespace ridgeline::emulator
