// The description of a device that the performance models use, and its roofline.
#pragma once

#include <algorithm>

#include "sim/work.h"

namespace ridgeline::sim {

// Rates are per microsecond.
struct Profile {
  double processors = 1;
  double cache_bytes = 0;
  double launch_us = 0;
  double bytes_per_us = 1;
  double flops_per_us = 1;  // The peak for 16-bit types.
  double fp8_flops_per_us = 1;
  double fp32_flops_per_us = 1;

  double peak_for(const Work& work) const {
    if (!work.on_tensor_cores()) return fp32_flops_per_us;
    if (work.value_bytes == 1) return fp8_flops_per_us;
    return work.tf32 ? std::max(flops_per_us / 2, fp32_flops_per_us) : flops_per_us;
  }

  double floor_us(const Work& work) const {
    return launch_us + std::max(work.flops() / peak_for(work), work.bytes() / bytes_per_us);
  }
};

}  // namespace ridgeline::sim
