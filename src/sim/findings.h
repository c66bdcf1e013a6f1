// Why a timeline took as long as it did. No microsecond is put down to two causes.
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
  kLaunchBound,  // This and the rest are of idle time.
  kHostSync,
  kCrossStream,
  kDeviceLatency  // The next kernel was already queued, so there is nothing to fix.
};
inline constexpr std::array<std::string_view, 9> kCauseNames = {
    "unfused_epilogue", "misaligned", "layout_copy",  "unfused_attention", "slow_kernel",
    "launch_bound",     "host_sync",  "cross_stream", "device_latency"};

struct Loss {
  Cause cause;
  int64_t operation;  // Which was slow, or which the device waited for.
  double microseconds;
};

std::vector<Loss> idle_losses(const Timeline& timeline);

// With no profile, only those that need no prediction.
std::vector<Loss> busy_losses(const Timeline& timeline, const std::optional<Profile>& device,
                              const VendorConstants& vendor);

}  // namespace ridgeline::sim
