// The time of each operation of a workload, with some library's kernels.
#pragma once

#include <span>
#include <vector>

#include "sim/vendor.h"

namespace ridgeline::sim {

enum class Model : uint8_t { kTheoretical, kWinograd, kRoofline, kVendor, kRidgeline, kCalibrated };
inline constexpr std::array<std::string_view, 6> kModelNames = {
    "theoretical", "theoretical-winograd", "roofline", "vendor", "ridgeline", "calibrated"};

struct Kernels {
  Model model = Model::kTheoretical;
  VendorConstants vendor{};
  // If calibrated: each class's share of the peak, or for one with no arithmetic of the memory's rate. 0 if
  // it is fused away.
  std::array<double, kClassNames.size()> efficiencies{};
};

struct Estimate {
  Class work_class = Class::kElementwise;
  double microseconds = 0;
  double softmax_microseconds = 0;  // The part of that which a model counts apart from attention's products.
};

std::vector<Estimate> simulate(std::span<const Work> works, const Profile& device, const Kernels& kernels);

}  // namespace ridgeline::sim
