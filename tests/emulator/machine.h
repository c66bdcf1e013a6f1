// Runs a kernel's threads on the CPU, one cluster at a time. Warps are scheduled in a seeded random order,
// and each runs until it must wait, so that a missing wait shows as a wrong result or a deadlock.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace ridgeline::emulator {

inline constexpr int kLanes = 32;

struct Launch {
  dim3 grid;
  int threads;
  int cluster_size;
  int shared_bytes;
  std::function<void()> body;
};

// Runs a kernel, and returns an error message, which is empty on success.
std::string run(const Launch& launch);

// Only a kernel's threads may use what follows.
struct Place {
  uint3 thread;
  uint3 block;
  dim3 grid;
  int rank;        // The block's rank in its cluster.
  int in_cluster;  // The thread's index in its cluster.
};
const Place& place();

// Ends the launch with an error unless the condition holds.
void require(bool condition, const char* violation);

void wait_until(const char* what, const std::function<bool()>& ready);

// Queues work that hardware does in the background. It happens at some later time, in any order.
void defer(std::function<void()> work);

// `exchange` waits for all lanes of the warp, which must be at the same kind of instruction, and returns
// their values.
using LaneValues = std::array<uint64_t, kLanes>;
const LaneValues& exchange(const char* instruction, uint64_t value);

// If `threads` is 0, the barrier counts all threads that have not exited.
void block_barrier(int id, int threads, bool waits);
void cluster_barrier();

// An address in shared memory names its block too. All of these functions check their bounds.
uint32_t shared_address_of(const void* pointer);
uint32_t in_block(uint32_t address, int rank);
std::byte* shared_at(uint32_t address, size_t bytes);
std::byte* own_shared_memory();
size_t offset_in_cluster(const std::byte* shared);

// Registers an action that runs when the calling thread exits.
void at_exit(std::function<void()> action);

}  // namespace ridgeline::emulator
