// The device's buffers, and the addresses that stand for them.
//
// WebGPU has no pointers, so an address here is a buffer's number in the high bits and an offset in the
// low 40. Lowering, the overlap checks and the plan cache can then treat it like any other address.
#pragma once

#include <map>
#include <vector>

#include "backend/webgpu/runtime/queue.h"

namespace ridgeline::webgpu {

struct BufferRange {
  WGPUBuffer buffer;
  int64_t offset;
  int64_t buffer_bytes;
};

class Buffers {
 public:
  explicit Buffers(const Connection& connection) : connection_(connection) {}

  // A released buffer is reused at once. That is safe, since the one queue runs everything in order.
  std::byte* allocate(size_t bytes);
  void release(std::byte* address);

  // Throws unless these bytes lie in one allocation.
  BufferRange find(const std::byte* address, int64_t bytes) const;

 private:
  struct Slot {
    WGPUBuffer buffer = nullptr;  // Null if the slot is free.
    int64_t bytes = 0;
  };

  WGPUBuffer create(int64_t bytes);
  void drop_cached();

  const Connection& connection_;
  std::vector<Slot> slots_{1};  // Slot 0 stays empty, so that no address is null.
  std::vector<size_t> free_slots_;
  std::multimap<int64_t, WGPUBuffer> cached_;
  int64_t cached_bytes_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace ridgeline::webgpu
