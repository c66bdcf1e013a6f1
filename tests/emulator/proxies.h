// Finds missing proxy fences. TMA and wgmma reach shared memory through the async proxy, so the warp that
// last touched the same bytes in any other way must have fenced since, or else the warp that starts the async
// access must have. Only the instructions of backend/cuda/common/ptx are seen, and not plain loads and stores
// through a pointer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ridgeline::emulator {

enum class Access : uint8_t { kRead, kWrite };

// Returns the index of the calling thread's warp in its cluster.
int own_warp();

// `bytes` points into shared memory, and stands for the aligned 16 bytes around it.
void note_generic_access(Access access, const std::byte* bytes, int warp);
void check_async_access(Access access, const std::byte* bytes);
void fence_async_proxy();

// The scheduler calls this as each cluster begins.
void forget_generic_accesses();

}  // namespace ridgeline::emulator
