// The emulator's scheduler of warps, its block and cluster barriers, and its shared memory.
#include "emulator/machine.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "backend/cuda/plan/gpu.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "emulator/fiber.h"
#include "emulator/proxies.h"

namespace ridgeline::emulator {
namespace {

// As on the card, the driver keeps the shared memory before this address.
constexpr uint32_t kFirstAddress = 1024;
constexpr int kRankShift = 24;
constexpr int kPoison = 0xff;

struct Meeting {
  int arrived = 0;
  unsigned held = 0;  // The number of times that the meeting has been completed.

  void close_if(int expected) {
    if (arrived == 0 || arrived < expected) return;
    arrived = 0;
    ++held;
  }
};

struct Warp {
  int alive = 0;
  Meeting meeting;
  const char* instruction = nullptr;
  std::array<LaneValues, 2> values{};  // A lane may be one meeting ahead of another.
};

struct Block {
  int alive = 0;
  std::array<Meeting, 16> barriers;
};

struct Thread {
  Place place;
  Warp* warp = nullptr;
  void* stack = nullptr;  // The stack is null once the thread has exited.
  const std::function<bool()>* ready = nullptr;
  const char* waits_for = "";
  std::vector<std::function<void()>> exit_actions;
};

struct Cluster {
  const Launch* launch = nullptr;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  std::vector<std::function<void()>> deferred;
  int alive = 0;
  Meeting barrier;
  Thread* current = nullptr;  // This is null while deferred work runs.
  void* scheduler_stack = nullptr;
  std::string error;
};

Cluster* cluster = nullptr;
alignas(1024) std::byte shared_memory[kMaxClusterSize][kHopperSharedBytes];

void yield() { ridgeline_switch_stack(&cluster->current->stack, cluster->scheduler_stack); }

std::string name_of(const Thread& thread) {
  return concatenate("block (", thread.place.block.x, ", ", thread.place.block.y, ") thread ",
                     thread.place.thread.x);
}

void attend(const char* what, Meeting& meeting, int expected, bool waits = true) {
  const unsigned held = meeting.held;
  ++meeting.arrived;
  meeting.close_if(expected);
  if (waits) wait_until(what, [&meeting, held] { return meeting.held != held; });
}

void thread_main() {
  cluster->launch->body();
  Thread& thread = *cluster->current;
  for (const auto& action : thread.exit_actions) action();
  Block& block = cluster->blocks[thread.place.rank];
  thread.warp->meeting.close_if(--thread.warp->alive);
  block.barriers[0].close_if(--block.alive);
  cluster->barrier.close_if(--cluster->alive);
  thread.stack = nullptr;
  void* abandoned = nullptr;
  ridgeline_switch_stack(&abandoned, cluster->scheduler_stack);
}

// Runs a warp until all its lanes must wait, and returns whether any lane moved.
bool run_warp(const Warp& warp, int first_thread) {
  bool moved = false;
  for (bool moving = true; moving && warp.alive > 0; moved |= moving) {
    moving = false;
    for (int lane = 0; lane < kLanes && cluster->error.empty(); ++lane) {
      Thread& thread = cluster->threads[first_thread + lane];
      if (thread.stack == nullptr || (thread.ready != nullptr && !(*thread.ready)())) continue;
      cluster->current = &thread;
      ridgeline_switch_stack(&cluster->scheduler_stack, thread.stack);
      moving = true;
    }
  }
  cluster->current = nullptr;
  return moved;
}

std::string describe_deadlock() {
  std::string text = "deadlock";
  for (const Thread& thread : cluster->threads) {
    const bool first_alive = &thread == &*std::ranges::find_if(cluster->threads, [&](const Thread& other) {
      return other.warp == thread.warp && other.stack != nullptr;
    });
    if (thread.stack != nullptr && first_alive)
      text += concatenate("; ", name_of(thread), " waits for ", thread.waits_for);
  }
  return text;
}

void run_cluster(std::mt19937& random) {
  std::vector<int> order(cluster->warps.size());
  std::iota(order.begin(), order.end(), 0);
  auto& deferred = cluster->deferred;
  while ((cluster->alive > 0 || !deferred.empty()) && cluster->error.empty()) {
    std::ranges::shuffle(order, random);
    // Some warps fall behind, unless nothing else can move.
    bool moved = !deferred.empty();
    for (const int warp : order) {
      if (!moved || random() % 4 != 0) moved |= run_warp(cluster->warps[warp], warp * kLanes);
    }
    for (size_t left = ceil_div(deferred.size(), 2); left > 0; --left) {
      std::swap(deferred[random() % deferred.size()], deferred.back());
      deferred.back()();
      deferred.pop_back();
    }
    if (!moved) cluster->error = describe_deadlock();
  }
}

std::string run_cluster_at(const Launch& launch, uint3 first_block, std::mt19937& random) {
  const int count = launch.threads * launch.cluster_size;
  Cluster state{.launch = &launch,
                .threads = std::vector<Thread>(count),
                .warps = std::vector<Warp>(count / kLanes, {.alive = kLanes}),
                .blocks = std::vector<Block>(launch.cluster_size, {.alive = launch.threads}),
                .alive = count};
  for (int index = 0; index < count; ++index) {
    const int rank = index / launch.threads;
    state.threads[index] = {.place = {.thread = {static_cast<unsigned>(index % launch.threads), 0, 0},
                                      .block = {first_block.x + rank, first_block.y, first_block.z},
                                      .grid = launch.grid,
                                      .rank = rank,
                                      .in_cluster = index},
                            .warp = &state.warps[index / kLanes],
                            .stack = fresh_stack(index, &thread_main)};
  }
  for (int rank = 0; rank < launch.cluster_size; ++rank)
    std::memset(shared_memory[rank], kPoison, launch.shared_bytes);
  forget_generic_accesses();
  cluster = &state;
  run_cluster(random);
  cluster = nullptr;
  return state.error;
}

}  // namespace

std::string run(const Launch& launch) {
  if (launch.threads % kLanes != 0 || launch.threads > 1024 || launch.shared_bytes > kHopperSharedBytes ||
      launch.grid.x % launch.cluster_size != 0 || launch.grid.x == 0 || launch.grid.y == 0 ||
      launch.grid.y > UINT16_MAX)
    return "the launch's shape is invalid";
  std::mt19937 random(0);
  for (unsigned z = 0; z < launch.grid.z; ++z) {
    for (unsigned y = 0; y < launch.grid.y; ++y) {
      for (unsigned x = 0; x < launch.grid.x; x += launch.cluster_size) {
        if (std::string error = run_cluster_at(launch, {x, y, z}, random); !error.empty()) return error;
      }
    }
  }
  return {};
}

const Place& place() { return cluster->current->place; }

void require(bool condition, const char* violation) {
  if (condition || !cluster->error.empty()) return;
  cluster->error = cluster->current != nullptr ? concatenate(name_of(*cluster->current), ": ", violation)
                                               : std::string(violation);
  if (cluster->current != nullptr) yield();
}

void wait_until(const char* what, const std::function<bool()>& ready) {
  if (ready()) return;
  Thread& thread = *cluster->current;
  thread.ready = &ready;
  thread.waits_for = what;
  yield();
}

void defer(std::function<void()> work) { cluster->deferred.push_back(std::move(work)); }

const LaneValues& exchange(const char* instruction, uint64_t value) {
  Warp& warp = *cluster->current->warp;
  if (warp.meeting.arrived == 0) warp.instruction = instruction;
  require(warp.instruction == instruction || std::strcmp(warp.instruction, instruction) == 0,
          "the warp has diverged");
  require(warp.alive == kLanes, "lanes that this instruction needs have exited");
  LaneValues& values = warp.values[warp.meeting.held % 2];
  values[place().thread.x % kLanes] = value;
  attend(instruction, warp.meeting, warp.alive);
  return values;
}

void block_barrier(int id, int threads, bool waits) {
  Block& block = cluster->blocks[place().rank];
  attend("a block barrier", block.barriers.at(id), threads > 0 ? threads : block.alive, waits);
}

void cluster_barrier() { attend("the cluster barrier", cluster->barrier, cluster->alive); }

uint32_t shared_address_of(const void* pointer) {
  const auto offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(own_shared_memory());
  require(offset <= static_cast<size_t>(cluster->launch->shared_bytes), "not a pointer into shared memory");
  return in_block(kFirstAddress + offset, place().rank);
}

uint32_t in_block(uint32_t address, int rank) { return address % (1 << kRankShift) | rank << kRankShift; }

std::byte* shared_at(uint32_t address, size_t bytes) {
  const uint32_t rank = address >> kRankShift;
  const uint32_t offset = in_block(address, 0) - kFirstAddress;
  const bool inside =
      rank < cluster->blocks.size() && offset + bytes <= static_cast<size_t>(cluster->launch->shared_bytes);
  require(inside, "an address is outside shared memory");
  if (!inside) return shared_memory[0];
  require(cluster->blocks[rank].alive > 0, "the shared memory of a block that has exited is in use");
  return &shared_memory[rank][offset];
}

std::byte* own_shared_memory() { return shared_memory[place().rank]; }

size_t offset_in_cluster(const std::byte* shared) { return shared - shared_memory[0]; }

void at_exit(std::function<void()> action) { cluster->current->exit_actions.push_back(std::move(action)); }

}  // namespace ridgeline::emulator
