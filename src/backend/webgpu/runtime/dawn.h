// Dawn's extensions to webgpu.h. Their numbers and layouts change between releases, and these are those of
// v20261009.190412.
#pragma once

#include <webgpu.h>

#include <array>

namespace ridgeline::webgpu::dawn {

// NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange): webgpu.h leaves these values to extensions.
inline constexpr auto kSubgroupMatrixFeature = static_cast<WGPUFeatureName>(0x50034);
inline constexpr auto kHostPointerFeature = static_cast<WGPUFeatureName>(0x5000F);
inline constexpr auto kTogglesType = static_cast<WGPUSType>(0x5000A);
inline constexpr auto kHostPointerType = static_cast<WGPUSType>(0x50012);
inline constexpr auto kMatrixConfigsType = static_cast<WGPUSType>(0x5003B);
// NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange)

// The first three unlock subgroup matrices, host pointers and f16. The others remove checks and work that our
// kernels do not need: they stay in bounds, write workgroup memory before reading it, and never divide by 0.
inline constexpr std::array kEnabledToggles = {
    "allow_unsafe_apis",  "use_vulkan_memory_model", "vulkan_enable_f16_on_nvidia",
    "disable_robustness", "disable_workgroup_init",  "disable_polyfills_on_integer_div_and_mod"};

struct Toggles {
  WGPUChainedStruct chain{nullptr, kTogglesType};
  size_t enabled_count = kEnabledToggles.size();
  const char* const* enabled = kEnabledToggles.data();
  size_t disabled_count = 0;
  const char* const* disabled = nullptr;
};

inline constexpr uint32_t kFloat32 = 1;
inline constexpr uint32_t kFloat16 = 2;

struct MatrixConfig {
  uint32_t operand_type;
  uint32_t result_type;
  uint32_t m;
  uint32_t n;
  uint32_t k;
  uint32_t min_subgroup_size;
  uint32_t max_subgroup_size;
};

struct MatrixConfigs {
  WGPUChainedStruct chain{nullptr, kMatrixConfigsType};
  size_t count = 0;
  const MatrixConfig* configs = nullptr;
};

struct HostPointer {
  WGPUChainedStruct chain{nullptr, kHostPointerType};
  void* pointer = nullptr;
  void (*dispose)(void* userdata) = nullptr;
  void* userdata = nullptr;
};

}  // namespace ridgeline::webgpu::dawn
