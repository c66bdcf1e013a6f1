// The analysis of a profiler trace: the time that was lost, by cause. No microsecond is attributed to two
// causes.
#pragma once

#include <optional>

#include "sim/timeline.h"
#include "sim/vendor.h"

namespace ridgeline::sim {

enum class Cause : uint8_t {
  kUnfusedEpilogue,
  kMisaligned,
  kLayoutCopy,
  kUnfusedAttention,
  kSlowKernel,
  kTransfer,
  kLaunchBound,  // This cause and those below explain idle time.
  kHostSync,
  kCrossStream,
  kDeviceLatency  // The next kernel was already queued, so there is nothing to fix.
};
inline constexpr std::array<std::string_view, 10> kCauseNames = {
    "unfused_epilogue", "misaligned",   "layout_copy", "unfused_attention", "slow_kernel",
    "transfer",         "launch_bound", "host_sync",   "cross_stream",      "device_latency"};

struct Loss {
  Cause cause;
  int64_t operation;  // The operation that was slow, or that the device waited for.
  double microseconds;
};

std::vector<Loss> idle_losses(const Timeline& timeline);

// With no device profile, this returns only the losses that need no predicted time.
std::vector<Loss> busy_losses(const Timeline& timeline, const std::optional<Profile>& device,
                              const VendorConstants& vendor);

}  // namespace ridgeline::sim
