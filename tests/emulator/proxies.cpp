// Tracks accesses to shared memory and proxy fences, in order to find missing fences.
#include "emulator/proxies.h"

#include <array>

#include "backend/cuda/plan/gpu.h"
#include "emulator/machine.h"

namespace ridgeline::emulator {
namespace {

constexpr size_t kUnitBytes = 16;
constexpr size_t kMostWarpsInBlock = 32;

struct Event {
  uint64_t time = 0;
  int warp = 0;
};

struct Unit {
  Event read;
  Event write;
};

uint64_t now = 0;
uint64_t cluster_start = 0;
std::array<uint64_t, kMaxClusterSize * kMostWarpsInBlock> last_fences;
std::array<Unit, size_t{kMaxClusterSize} * kHopperSharedBytes / kUnitBytes> units;

Unit& unit_at(const std::byte* bytes) { return units[offset_in_cluster(bytes) / kUnitBytes]; }

bool is_fenced(const Event& event) {
  return event.time <= cluster_start || last_fences[event.warp] > event.time ||
         last_fences[own_warp()] > event.time;
}

}  // namespace

int own_warp() { return place().in_cluster / kLanes; }

void note_generic_access(Access access, const std::byte* bytes, int warp) {
  Unit& unit = unit_at(bytes);
  (access == Access::kRead ? unit.read : unit.write) = {++now, warp};
}

void check_async_access(Access access, const std::byte* bytes) {
  const Unit& unit = unit_at(bytes);
  require(is_fenced(unit.write), "TMA or wgmma follows a write to shared memory with no proxy fence");
  require(access == Access::kRead || is_fenced(unit.read),
          "TMA follows a read of shared memory with no proxy fence");
}

void fence_async_proxy() { last_fences[own_warp()] = ++now; }

void forget_generic_accesses() { cluster_start = now; }

}  // namespace ridgeline::emulator
