// An explicit im2col, which copies convolution windows into dense rows. A thread writes one 16-byte unit.
#include "backend/cuda/common/conv/launch.h"
#include "backend/cuda/common/ptx/execution.cuh"
#include "backend/cuda/common/quantize/vector.cuh"
#include "backend/cuda/plan/vectors.h"

namespace ridgeline::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitBytes = 16;
constexpr int kSectorWindows = 16;

using Unit = Words<kUnitBytes>;

struct Job {
  Unfolding copy;
  int blocks = 0;
  int windows = 0;
  bool copies_units = false;
  // Neighbouring threads take this many windows before they move along a row. It is a memory sector's worth
  // if a channel's pixels are contiguous, and otherwise 1.
  FastDivisor interleaved;
  FastDivisor units_per_window;
  FastDivisor units_per_group;
  FastDivisor channel_pitch;
  FastDivisor filter_size_w;
  FastDivisor filter_size_h;
  FastDivisor outputs_w;
  FastDivisor outputs_h;
};

struct UnfoldParams {
  Job jobs[2];
};

template <class Element>
RL_DEVICE void copy_unit(const Job& job, int index) {
  constexpr int kElements = kUnitBytes / sizeof(Element);
  const Windows& source = job.copy.source;
  const auto [of_bundle, in_bundle] = job.interleaved.divide(index);
  const auto [bundle, of_window] = job.units_per_window.divide(of_bundle);
  const int window = bundle * job.interleaved.divisor() + in_bundle;
  if (window >= job.windows) return;
  const FastDivisor::Result group = job.units_per_group.divide(of_window);
  const FastDivisor::Result line = job.outputs_w.divide(window);
  const FastDivisor::Result image = job.outputs_h.divide(line.quotient);
  const auto address_of = [&](int element) -> const std::byte* {
    const auto [filter_pos, channel] = job.channel_pitch.divide(group.remainder * kElements + element);
    const auto [filter_row, along_w] = job.filter_size_w.divide(filter_pos);
    const auto [frame, along_h] = job.filter_size_h.divide(filter_row);
    if (frame >= source.along_t.filter_size || channel >= source.channels) return nullptr;
    return source.address(
        source.along_t.image(image.quotient, frame), source.along_h.position(image.remainder, along_h),
        source.along_w.position(line.remainder, along_w), group.quotient * source.channels + channel);
  };

  Unit unit{};
  if (job.copies_units) {
    if (const std::byte* address = address_of(0)) unit = read_at<Unit>(address);
  } else {
    uint32_t elements[kElements] = {};
    if (job.channel_pitch.divisor() % kElements == 0) {
      // All channels of the unit come from one pixel.
      const std::byte* address = address_of(0);
      const int64_t channels =
          address == nullptr
              ? 0
              : source.channels - job.channel_pitch.divide(group.remainder * kElements).remainder;
#pragma unroll
      for (int i = 0; i < kElements; ++i) {
        if (i < channels)
          elements[i] = read_at<Element>(address + i * source.x.column_stride * int{sizeof(Element)});
      }
    } else {
#pragma unroll
      for (int i = 0; i < kElements; ++i) {
        if (const std::byte* address = address_of(i)) elements[i] = read_at<Element>(address);
      }
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i)
      unit.words[i * sizeof(Element) / 4] |= elements[i] << i * sizeof(Element) % 4 * 8;
  }
  write_at(job.copy.destination + (int64_t{window} * job.units_per_window.divisor() + of_window) * kUnitBytes,
           unit);
}

template <class Element>
__global__ void __launch_bounds__(kThreads) unfold(const __grid_constant__ UnfoldParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int of_first = params.jobs[0].blocks;
  for (auto block = static_cast<int>(blockIdx.x); block < of_first + params.jobs[1].blocks;
       block += static_cast<int>(gridDim.x)) {
    const bool second = block >= of_first;
    copy_unit<Element>(params.jobs[second ? 1 : 0],
                       (second ? block - of_first : block) * kThreads + static_cast<int>(threadIdx.x));
  }
}

Job job_of(const Unfolding& copy) {
  if (copy.pitch == 0) return {};
  const Windows& source = copy.source;
  const auto divisor = [](int64_t size) { return FastDivisor(static_cast<int>(size)); };
  const int64_t units = copy.pitch * size_of(source.x.dtype) / kUnitBytes;
  const int interleaved =
      source.x.row_stride == 1 && source.per_image() > 1 && source.count() >= kSectorWindows ? kSectorWindows
                                                                                             : 1;
  return {copy,
          static_cast<int>(ceil_div(round_up(source.count(), interleaved) * source.groups * units, kThreads)),
          static_cast<int>(source.count()),
          source.channels % kVectorValues == 0 && has_whole_vectors(source.x, source.x.dtype),
          divisor(interleaved),
          divisor(source.groups * units),
          divisor(units),
          divisor(copy.channel_pitch),
          divisor(source.along_w.filter_size),
          divisor(source.along_h.filter_size),
          divisor(source.along_w.output),
          divisor(source.along_h.output)};
}

}  // namespace

void launch_unfold(const Queue& queue, const std::array<Unfolding, 2>& copies, int sm_limit) {
  if (copies[0].pitch == 0 && copies[1].pitch == 0) return;
  const UnfoldParams params{{job_of(copies[0]), job_of(copies[1])}};
  const bool wide = size_of(copies[copies[0].pitch > 0 ? 0 : 1].source.x.dtype) == 4;
  launch(queue, reinterpret_cast<const void*>(wide ? &unfold<uint32_t> : &unfold<uint16_t>),
         {looping_grid(params.jobs[0].blocks + params.jobs[1].blocks, queue.gpu, sm_limit), kThreads},
         &params);
}

}  // namespace ridgeline::gpu
