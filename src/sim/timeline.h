// A profiler trace: what one GPU did, and what the host did meanwhile. Times are in microseconds.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "sim/work.h"

namespace ridgeline::sim {

struct Interval {
  double begin = 0;
  double end = 0;

  double length() const { return end - begin; }
};

// What a kernel is for, judged by its name.
enum class Purpose : uint8_t { kOwn, kPointwise, kLayout, kReadback, kClear };
inline constexpr std::array<std::string_view, 5> kPurposeNames = {"own", "pointwise", "layout", "readback",
                                                                  "clear"};

// A kernel, a copy or a memset.
struct Activity {
  Interval time;
  Interval launch;   // The host's launch call. Both ends are -infinity if the trace lacks it.
  double requested;  // When the operation that made that call began.
  int64_t stream;
  int64_t operation;  // An index into the works.
  Purpose purpose;
};

// Each vector is sorted by start time.
struct Timeline {
  std::vector<Work> works;
  std::vector<Activity> activities;
  std::vector<Interval> host_waits;
  std::vector<Interval> stream_waits;
};

}  // namespace ridgeline::sim
