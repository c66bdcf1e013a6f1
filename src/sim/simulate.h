// The simulator, which predicts the time of each operation of a workload under a model of some library's
// kernels.
#pragma once

#include <span>
#include <vector>

#include "sim/vendor.h"

namespace ridgeline::sim {

enum class Model : uint8_t {
  kTheoretical,
  kWinograd,
  kRoofline,
  kVendor,
  kInductor,
  kRidgeline,
  kRidgelineAlone,
  kCalibrated
};
inline constexpr std::array<std::string_view, 8> kModelNames = {
    "theoretical", "theoretical-winograd",  "roofline",  "vendor", "inductor",
    "ridgeline",   "ridgeline-no-inductor", "calibrated"};

struct Kernels {
  Model model = Model::kTheoretical;
  VendorConstants vendor{};
  // For kCalibrated, each class's fraction of the peak FLOP rate, or of the memory bandwidth if it has no
  // arithmetic. 0 means that the class is fused away.
  std::array<double, kClassNames.size()> efficiencies{};
};

struct Estimate {
  Class work_class = Class::kElementwise;
  double microseconds = 0;
  // The part of that time which a model counts apart from attention's two matmuls.
  double softmax_microseconds = 0;
};

std::vector<Estimate> simulate(std::span<const Work> works, const Profile& device, const Kernels& kernels);

}  // namespace ridgeline::sim
