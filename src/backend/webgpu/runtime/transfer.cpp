#include "backend/webgpu/runtime/transfer.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "backend/webgpu/runtime/dawn.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

constexpr size_t kWord = 4;  // WebGPU copies whole, aligned words.
// A staged copy goes in pieces of this size, which bounds the host memory that it takes.
constexpr size_t kStagingBytes = size_t{64} << 20;
// Importing pages has a fixed cost, and the call must wait for the copy, so small arrays are staged.
constexpr size_t kLeastImportedBytes = size_t{4} << 20;

enum class Direction : uint8_t { kToDevice, kToHost };

// Lets the device copy straight from or to the host's pages. Returns how many leading bytes it copied, which
// is 0 if the driver cannot import them, as it cannot those of a mapped file.
size_t copy_through_host_pointer(Gpu& gpu, const std::byte* host, const BufferRange& range, size_t bytes,
                                 Direction direction) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(host) % page;
  if (!gpu.capabilities().host_pointers || bytes < kLeastImportedBytes || lead % kWord != 0 ||
      range.offset % kWord != 0)
    return 0;
  bytes -= bytes % kWord;
  const Library& api = gpu.connection.api();
  dawn::HostPointer pages{.pointer = const_cast<std::byte*>(host - lead), .dispose = [](void*) {}};
  const WGPUBufferDescriptor descriptor{.nextInChain = &pages.chain,
                                        .usage = WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst,
                                        .size = round_up(lead + bytes, page)};
  WGPUBuffer imported = nullptr;
  const bool failed =
      !gpu.connection
           .error_of([&] { imported = api.DeviceCreateBuffer(gpu.connection.device(), &descriptor); })
           .empty();
  if (!failed) {
    direction == Direction::kToDevice ? gpu.queue.copy(imported, lead, range.buffer, range.offset, bytes)
                                      : gpu.queue.copy(range.buffer, range.offset, imported, lead, bytes);
    gpu.queue.finish();
    // Dawn frees the import after the next submission. The caller may unmap the pages once this returns.
    api.BufferDestroy(imported);
    gpu.queue.finish();
    gpu.connection.process_events();
  }
  if (imported != nullptr) api.BufferRelease(imported);
  return failed ? 0 : bytes;
}

void download_staged(Gpu& gpu, std::byte* to, WGPUBuffer from, size_t offset, size_t bytes) {
  const Library& api = gpu.connection.api();
  const size_t lead = offset % kWord;
  const WGPUBufferDescriptor descriptor{.usage = WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst,
                                        .size = round_up(lead + bytes, kWord)};
  WGPUBuffer staging = nullptr;
  const std::string error = gpu.connection.error_of(
      [&] { staging = api.DeviceCreateBuffer(gpu.connection.device(), &descriptor); });
  if (!error.empty())
    fail(Failure::kDevice, "the WebGPU device could not allocate a staging buffer: ", error);
  gpu.queue.copy(from, offset - lead, staging, 0, descriptor.size);
  gpu.queue.submit();
  struct Mapping {
    bool done = false;
    std::string error;
  } mapping;
  const auto receive = [](WGPUMapAsyncStatus status, WGPUStringView message, void* self, void*) {
    *static_cast<Mapping*>(self) = {
        true, status == WGPUMapAsyncStatus_Success ? "" : concatenate(": ", text_of(message))};
  };
  gpu.connection.wait(
      api.BufferMapAsync(staging, WGPUMapMode_Read, 0, descriptor.size,
                         {nullptr, WGPUCallbackMode_AllowProcessEvents, receive, &mapping, nullptr}),
      mapping.done);
  if (mapping.error.empty()) {
    std::memcpy(
        to, static_cast<const std::byte*>(api.BufferGetConstMappedRange(staging, 0, descriptor.size)) + lead,
        bytes);
    api.BufferUnmap(staging);
  }
  api.BufferRelease(staging);
  gpu.connection.check();
  if (!mapping.error.empty())
    fail(Failure::kDevice, "the WebGPU device's memory could not be read", mapping.error);
}

}  // namespace

void upload(Gpu& gpu, std::byte* to, const std::byte* from, size_t bytes) {
  const BufferRange range = gpu.buffers.find(to, static_cast<int64_t>(bytes));
  if (range.offset != 0)
    fail(Failure::kInvalidValue, "a copy to the device must go to the start of an allocation");
  // A write goes ahead of any dispatch that has not been submitted, which may still use a recycled buffer.
  gpu.queue.submit();
  const auto write = [&](size_t offset, const void* data, size_t count) {
    gpu.connection.api().QueueWriteBuffer(gpu.connection.queue(), range.buffer, offset, data, count);
  };
  size_t done = copy_through_host_pointer(gpu, from, range, bytes, Direction::kToDevice);
  while (bytes - done >= kWord) {
    const size_t count = std::min(kStagingBytes, (bytes - done) / kWord * kWord);
    write(done, from + done, count);
    done += count;
    // The implementation keeps its staging memory until the device has read it.
    if (count >= kLeastImportedBytes) gpu.queue.finish();
  }
  if (done < bytes) {
    uint32_t last = 0;
    std::memcpy(&last, from + done, bytes - done);
    write(done, &last, kWord);
  }
  gpu.connection.check();
}

void download(Gpu& gpu, std::byte* to, const std::byte* from, size_t bytes) {
  const BufferRange range = gpu.buffers.find(from, static_cast<int64_t>(bytes));
  for (size_t done = copy_through_host_pointer(gpu, to, range, bytes, Direction::kToHost); done < bytes;
       done += kStagingBytes)
    download_staged(gpu, to + done, range.buffer, range.offset + done, std::min(kStagingBytes, bytes - done));
}

}  // namespace ridgeline::webgpu
