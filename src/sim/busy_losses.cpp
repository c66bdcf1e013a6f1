// Finds the time that a trace loses while the GPU is busy: unfused operations, layout copies, slow
// kernels and transfers.
#include <algorithm>
#include <limits>

#include "sim/findings.h"
#include "sim/fusion.h"

namespace ridgeline::sim {
namespace {

// Predictions are inexact, so a kernel counts as slow only if it takes this many times as long.
constexpr double kSlowRatio = 2;
// The fraction of the roofline's speed that a good memory-bound pass reaches.
constexpr double kPassShare = 0.7;
// An epilogue still reads a residual, which is one of the pass's three arrays.
constexpr double kResidualSaving = 2.0 / 3;

struct Spent {
  double own = 0;
  double pointwise = 0;
  double layout = 0;
};

std::vector<Spent> spent_by_operation(const Timeline& timeline) {
  std::vector<Spent> spent(timeline.works.size());
  for (const Activity& activity : timeline.activities) {
    Spent& sums = spent[activity.operation];
    const bool is_helper =
        timeline.works[activity.operation].kind == Kind::kLinear && activity.purpose == Purpose::kPointwise;
    (activity.purpose == Purpose::kLayout ? sums.layout
     : is_helper                          ? sums.pointwise
                                          : sums.own) += activity.time.length();
  }
  return spent;
}

// A transfer costs the time in which nothing else runs beside it.
std::vector<Loss> exposed_transfers(const Timeline& timeline) {
  const auto is_transfer = [&](const Activity& activity) {
    return timeline.works[activity.operation].kind == Kind::kTransfer;
  };
  std::vector<Loss> losses;
  double covered = -std::numeric_limits<double>::infinity();
  const std::vector<Activity>& all = timeline.activities;
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_transfer(all[i])) {
      double exposed = 0;
      double reached = std::max(covered, all[i].time.begin);
      for (size_t later = i + 1; later < all.size() && all[later].time.begin < all[i].time.end; ++later) {
        if (is_transfer(all[later])) continue;
        exposed += std::max(0.0, all[later].time.begin - reached);
        reached = std::max(reached, all[later].time.end);
      }
      exposed += std::max(0.0, all[i].time.end - reached);
      if (exposed > 0) losses.push_back({Cause::kTransfer, all[i].operation, exposed});
    }
    covered = std::max(covered, all[i].time.end);
  }
  return losses;
}

double attainable(Work work, const Profile& device, const VendorConstants& vendor) {
  work.misaligned = work.flash2 = work.planes = false;
  // A pass's few microseconds of start-up are no fault of its own.
  if (work.is_pass()) return device.launch_us + device.floor_us(work) / kPassShare;
  return vendor_microseconds(work, device, vendor);
}

}  // namespace

std::vector<Loss> busy_losses(const Timeline& timeline, const std::optional<Profile>& device,
                              const VendorConstants& vendor) {
  const std::vector<Spent> spent = spent_by_operation(timeline);
  const std::vector<Fusion> fusions = find_fusions(timeline.works);
  std::vector<Loss> losses = exposed_transfers(timeline);
  double owed = 0;  // The time of a fused attention, which its parts' savings must pay for.
  for (int64_t i = 0; i < std::ssize(spent); ++i) {
    const Work& work = timeline.works[i];
    const Fusion& fusion = fusions[i];
    const auto blame = [&](Cause cause, double microseconds) {
      if (microseconds > 0) losses.push_back({cause, i, microseconds});
    };
    const auto [own, pointwise, layout] = spent[i];
    blame(Cause::kLayoutCopy, layout);
    if (fusion.fate == Fate::kAttentionPart) {
      if (fusion.whole) owed = device ? attainable(*fusion.whole, *device, vendor) : 2 * own;
      blame(Cause::kUnfusedAttention, own + pointwise - owed);
      owed = std::max(0.0, owed - own - pointwise);
    } else if (fusion.fate == Fate::kEpilogue) {
      blame(Cause::kUnfusedEpilogue, work.role == Role::kResidual ? kResidualSaving * own : own);
    } else if (fusion.fate == Fate::kLayoutCopy) {
      // Avoiding a concatenation takes more than a change of layout.
      if (work.access != Access::kDense) blame(Cause::kLayoutCopy, own);
    } else if (work.is_modelled()) {
      const double excess = device ? std::max(0.0, own - attainable(work, *device, vendor)) : 0;
      // A GEMM that starts from a copy of its addend also reads that copy.
      if (pointwise > 0) blame(Cause::kUnfusedEpilogue, pointwise + (work.misaligned ? 0 : excess));
      if (work.misaligned && work.kind == Kind::kLinear) {
        blame(Cause::kMisaligned, excess);
      } else if (pointwise == 0 && own > kSlowRatio * (own - excess)) {
        blame(Cause::kSlowKernel, excess);
      }
    }
  }
  return losses;
}

}  // namespace ridgeline::sim
