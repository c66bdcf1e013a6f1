// Finds missing proxy fences. TMA and wgmma reach shared memory through the async proxy, so the warp that
// last touched the same bytes in any other way must have fenced since, or else the warp that starts the async
// access. Only the instructions of cuda/ptx are seen, and not plain loads and stores through a pointer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ridgeline::emulator {

enum class Access : uint8_t { kRead, kWrite };

// The calling thread's, counted through its cluster.
int own_warp();

// `bytes` points into shared memory, and stands for its aligned unit of 16.
void note_generic_access(Access access, const std::byte* bytes, int warp);
void check_async_access(Access access, const std::byte* bytes);
void fence_async_proxy();

// As a cluster begins.
void forget_generic_accesses();

}  // namespace ridgeline::emulator
