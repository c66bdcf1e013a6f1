// Applies the chosen performance model to each operation of a workload.
#include "sim/simulate.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "sim/compilers.h"
#include "sim/fusion.h"
#include "sim/own_kernels.h"

namespace ridgeline::sim {
namespace {

// The limit of Winograd's saving on a 3x3 filter, as its tiles grow without bound.
constexpr double kWinogradGain = 9;

Estimate at_peak(const Work& work, Class work_class, const Profile& device) {
  // Philip Turner's tables count all arithmetic at one peak rate.
  const double peak = work.is_pass() ? device.flops_per_us : device.peak_for(work);
  const double softmax =
      work.kind == Kind::kAttention ? kFlopsPerScore * work.scores() / device.flops_per_us : 0;
  return {work_class, work.flops() / peak + softmax, softmax};
}

Estimate calibrated(const Work& work, Estimate ideal, const Profile& device, const Kernels& kernels) {
  const auto slowed = [&](double time, Class work_class) {
    const double efficiency = kernels.efficiencies[static_cast<size_t>(work_class)];
    return efficiency > 0 ? time / efficiency : 0;
  };
  const double own =
      work.flops() > 0 ? ideal.microseconds - ideal.softmax_microseconds : work.bytes() / device.bytes_per_us;
  const double softmax = slowed(ideal.softmax_microseconds, Class::kSoftmax);
  return {ideal.work_class, slowed(own, ideal.work_class) + softmax, softmax};
}

// Inductor's kernels read their arrays densely, and it pads GEMMs and keeps images channels-last.
double by_inductor(Work work, const Profile& device, const VendorConstants& vendor) {
  work.misaligned = work.planes = work.older_kernel = false;
  work.variant = Variant::kUsual;
  if (!work.is_pass()) return vendor_microseconds(work, device, vendor);
  // A group norm's statistics take a trip of their own.
  // Windows overlap, and what is read again comes from the caches.
  const double trips = work.kind == Kind::kGroupNorm ? 2 : (work.access == Access::kWindowed ? 1.4 : 1);
  work.kind = Kind::kElementwise;
  work.access = Access::kDense;
  work.rows *= std::exchange(work.batch, 1);
  return trips * vendor_microseconds(work, device, vendor);
}

double compiled(const Work& work, const Fusion& fusion, const Profile& device, const Kernels& kernels) {
  if (fusion.fate != Fate::kKept && !fusion.whole) return 0;
  const Work& launched = fusion.whole ? *fusion.whole : work;
  if (kernels.model != Model::kInductor) {
    if (const std::optional<double> own = own_microseconds(launched, fusion, device)) return *own;
  }
  return kernels.model == Model::kRidgelineAlone ? vendor_microseconds(launched, device, kernels.vendor)
                                                 : by_inductor(launched, device, kernels.vendor);
}

Estimate estimate(const Work& work, const Fusion& fusion, const Profile& device, const Kernels& kernels) {
  if (!work.is_modelled() && fusion.fate != Fate::kExpertsPart)
    return {fusion.work_class, vendor_microseconds(work, device, kernels.vendor)};
  Estimate ideal = at_peak(work, fusion.work_class, device);
  switch (kernels.model) {
    case Model::kTheoretical: break;
    case Model::kWinograd:
      if (work.kind == Kind::kConv && work.filter_size_h == 3 && work.filter_size_w == 3)
        ideal.microseconds /= kWinogradGain;
      break;
    case Model::kRoofline: return {fusion.work_class, device.floor_us(work)};
    case Model::kVendor: return {fusion.work_class, vendor_microseconds(work, device, kernels.vendor)};
    case Model::kInductor:
    case Model::kRidgeline:
    case Model::kRidgelineAlone: return {fusion.work_class, compiled(work, fusion, device, kernels)};
    case Model::kCalibrated: return calibrated(work, ideal, device, kernels);
  }
  return ideal;
}

// Our kernels' cost models are fitted to short bursts. A step that keeps the tensor cores busy for longer
// reaches the card's power limit, and its clock falls.
void throttle(std::span<const Work> works, std::span<Estimate> estimates) {
  constexpr double kBurstMicroseconds = 4e3;
  constexpr double kSustainedMicroseconds = 16e3;
  constexpr double kSlowdown = 1.1;
  double busy = 0;
  for (size_t i = 0; i < works.size(); ++i)
    busy += works[i].is_modelled() && works[i].on_tensor_cores() ? estimates[i].microseconds : 0;
  const double way =
      std::clamp((busy - kBurstMicroseconds) / (kSustainedMicroseconds - kBurstMicroseconds), 0.0, 1.0);
  for (size_t i = 0; i < works.size(); ++i) {
    if (works[i].is_modelled() && works[i].on_tensor_cores())
      estimates[i].microseconds *= std::lerp(1.0, kSlowdown, way);
  }
}

}  // namespace

std::vector<Estimate> simulate(std::span<const Work> works, const Profile& device, const Kernels& kernels) {
  std::vector<Fusion> fusions = find_fusions(works);
  if (kernels.model == Model::kInductor) drop_epilogues(fusions);
  if (kernels.model == Model::kRidgeline || kernels.model == Model::kRidgelineAlone)
    join_linear_layers(works, fusions, device);
  if (kernels.model == Model::kRidgeline) {
    fold_into_convolutions(works, fusions);
    fold_into_experts(works, fusions);
  }
  if (kernels.model == Model::kInductor || kernels.model == Model::kRidgeline) join_passes(works, fusions);
  std::vector<Estimate> estimates;
  estimates.reserve(works.size());
  for (size_t i = 0; i < works.size(); ++i)
    estimates.push_back(estimate(works[i], fusions[i], device, kernels));
  if (kernels.model == Model::kRidgeline || kernels.model == Model::kRidgelineAlone)
    throttle(works, estimates);
  return estimates;
}

}  // namespace ridgeline::sim
