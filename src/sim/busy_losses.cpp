// Finds the time that a trace loses while the GPU is busy: unfused operations, layout copies and slow
// kernels.
#include <algorithm>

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
  std::vector<Loss> losses;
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
    } else if (work.kind != Kind::kUnknown) {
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
