// Finds why the GPU sat idle between the activities of a trace.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "sim/findings.h"

namespace ridgeline::sim {
namespace {

// The first of the calls that begins after `from`, if it ends by `to`.
const Interval* call_between(const std::vector<Interval>& calls, double from, double to) {
  const auto found = std::ranges::lower_bound(calls, from, {}, &Interval::begin);
  return found != calls.end() && found->end <= to ? &*found : nullptr;
}

// The first two operations under a profiler are slow, and the host is not yet far enough ahead of the GPU to
// hide that. Returns the time at which the second began.
double end_of_warm_up(const std::vector<Activity>& activities) {
  const auto second = std::ranges::adjacent_find(activities, std::not_equal_to(), &Activity::requested);
  return second != activities.end() ? second[1].requested : std::numeric_limits<double>::infinity();
}

class IdleTime {
 public:
  explicit IdleTime(const Timeline& timeline)
      : timeline_(timeline), warm_up_end_(end_of_warm_up(timeline.activities)) {}

  // `previous` is the activity that ended last.
  void add(const Activity& previous, const Activity& next) {
    double gap = std::max(0.0, next.time.begin - previous.time.end);
    const auto blame = [&](Cause cause, double limit = std::numeric_limits<double>::infinity()) {
      const double part = std::clamp(limit, 0.0, gap);
      if (part > 0) losses_.push_back({cause, next.operation, part});
      gap -= part;
      return part;
    };
    const auto between = [&](const std::vector<Interval>& calls) {
      return call_between(calls, previous.launch.begin, next.launch.begin);
    };
    const bool handed_over = next.stream != previous.stream && between(timeline_.stream_waits) != nullptr;
    if (const Interval* wait = between(timeline_.host_waits)) {
      head_start_ = wait->length();
      blame(Cause::kHostSync);
    } else if (next.purpose == Purpose::kReadback) {
      blame(Cause::kHostSync);
    } else if (next.launch.end <= previous.time.end) {
      blame(handed_over ? Cause::kCrossStream : Cause::kDeviceLatency);
    } else if (next.requested <= warm_up_end_ && std::isfinite(next.requested)) {
      blame(Cause::kDeviceLatency);
    } else {
      if (handed_over) blame(Cause::kCrossStream, next.requested - previous.launch.end);
      head_start_ -= blame(Cause::kHostSync, head_start_);
      blame(Cause::kLaunchBound);
    }
  }

  std::vector<Loss> take() { return std::move(losses_); }

 private:
  const Timeline& timeline_;
  double warm_up_end_;
  double head_start_ = 0;  // The lead over the GPU that the host would still have, had it not synchronised.
  std::vector<Loss> losses_;
};

}  // namespace

std::vector<Loss> idle_losses(const Timeline& timeline) {
  IdleTime idle(timeline);
  const Activity* latest = nullptr;
  for (const Activity& activity : timeline.activities) {
    if (latest != nullptr) idle.add(*latest, activity);
    if (latest == nullptr || activity.time.end > latest->time.end) latest = &activity;
  }
  return idle.take();
}

}  // namespace ridgeline::sim
