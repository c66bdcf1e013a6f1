#include "backend/webgpu/runtime/buffers.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

constexpr int kOffsetBits = 40;
// The cache may always hold this much, and otherwise as much as is in use.
constexpr int64_t kLeastCacheLimit = int64_t{1} << 30;

// There are eight sizes to each power of two, so that released buffers suit later requests.
int64_t size_class(size_t bytes) {
  return static_cast<int64_t>(
      round_up(std::max<size_t>(bytes, 1), std::max<size_t>(std::bit_floor(bytes) / 8, 512)));
}

}  // namespace

WGPUBuffer Buffers::create(int64_t bytes) {
  const WGPUBufferDescriptor descriptor{
      .usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst,
      .size = static_cast<uint64_t>(bytes)};
  while (true) {
    WGPUBuffer buffer = nullptr;
    const std::string error = connection_.error_of(
        [&] { buffer = connection_.api().DeviceCreateBuffer(connection_.device(), &descriptor); });
    if (error.empty() && buffer != nullptr) return buffer;
    if (buffer != nullptr) connection_.api().BufferRelease(buffer);
    if (cached_.empty()) {
      fail(Failure::kDevice, "the WebGPU device could not allocate ", bytes, " bytes, with ", used_bytes_,
           " in use: ", error);
    }
    drop_cached();
  }
}

// Commands that still use a buffer hold references of their own.
void Buffers::drop_cached() {
  for (const auto& [bytes, buffer] : cached_) connection_.api().BufferRelease(buffer);
  cached_.clear();
  cached_bytes_ = 0;
}

std::byte* Buffers::allocate(size_t bytes) {
  const int64_t most = connection_.capabilities().buffer_bytes / 512 * 512;
  if (bytes > static_cast<size_t>(most))
    fail(Failure::kDevice, "the WebGPU device could not allocate ", bytes,
         " bytes, since a buffer holds at most ", most);
  Slot slot{nullptr, std::min(size_class(bytes), most)};
  if (const auto found = cached_.find(slot.bytes); found != cached_.end()) {
    slot.buffer = found->second;
    cached_.erase(found);
    cached_bytes_ -= slot.bytes;
  } else {
    if (cached_bytes_ > std::max(kLeastCacheLimit, used_bytes_)) drop_cached();
    slot.buffer = create(slot.bytes);
  }
  if (free_slots_.empty()) {
    free_slots_.push_back(slots_.size());
    slots_.emplace_back();
  }
  const size_t index = free_slots_.back();
  free_slots_.pop_back();
  slots_[index] = slot;
  used_bytes_ += slot.bytes;
  return reinterpret_cast<std::byte*>(index << kOffsetBits);  // NOLINT(performance-no-int-to-ptr)
}

void Buffers::release(std::byte* address) {
  if (find(address, 0).offset != 0)
    fail(Failure::kInvalidValue, "the address is not the start of an allocation");
  const size_t index = reinterpret_cast<uintptr_t>(address) >> kOffsetBits;
  const Slot slot = std::exchange(slots_[index], {});
  free_slots_.push_back(index);
  cached_.emplace(slot.bytes, slot.buffer);
  cached_bytes_ += slot.bytes;
  used_bytes_ -= slot.bytes;
}

BufferRange Buffers::find(const std::byte* address, int64_t bytes) const {
  const size_t index = reinterpret_cast<uintptr_t>(address) >> kOffsetBits;
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % (size_t{1} << kOffsetBits));
  if (index >= slots_.size() || slots_[index].buffer == nullptr || bytes < 0 ||
      bytes > slots_[index].bytes - offset)
    fail(Failure::kInvalidValue,
         "an array reaches outside the memory that was allocated on the WebGPU device");
  return {slots_[index].buffer, offset, slots_[index].bytes};
}

}  // namespace ridgeline::webgpu
