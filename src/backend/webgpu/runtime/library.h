// The functions of webgpu.h, from an implementation that is loaded at run time.
#pragma once

#include <webgpu.h>

#include <string_view>

#include "backend/webgpu/backend.h"

namespace ridgeline::webgpu {

// clang-format off
#define RL_WEBGPU_FUNCTIONS(X)                                                                                 \
  X(CreateInstance) X(InstanceRequestAdapter) X(InstanceWaitAny) X(InstanceProcessEvents)                      \
  X(AdapterGetInfo) X(AdapterInfoFreeMembers) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterRequestDevice) \
  X(DeviceGetQueue) X(DeviceDestroy) X(DeviceCreateBuffer) X(DeviceCreateShaderModule)                         \
  X(DeviceCreateBindGroupLayout) X(DeviceCreatePipelineLayout) X(DeviceCreateComputePipeline)                  \
  X(DeviceCreateBindGroup) X(DeviceCreateCommandEncoder) X(DevicePushErrorScope) X(DevicePopErrorScope)        \
  X(BufferMapAsync) X(BufferGetConstMappedRange) X(BufferUnmap) X(BufferDestroy) X(BufferRelease)              \
  X(ShaderModuleRelease) X(PipelineLayoutRelease) X(BindGroupRelease) X(CommandBufferRelease)                  \
  X(CommandEncoderBeginComputePass) X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderFinish)                \
  X(CommandEncoderRelease) X(ComputePassEncoderSetPipeline) X(ComputePassEncoderSetBindGroup)                  \
  X(ComputePassEncoderDispatchWorkgroups) X(ComputePassEncoderEnd) X(ComputePassEncoderRelease)                \
  X(QueueSubmit) X(QueueWriteBuffer) X(QueueOnSubmittedWorkDone)
// clang-format on

struct Library {
  // Throws if the library cannot be loaded, or lacks a function.
  explicit Library(const Provider& provider);

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define RL_DECLARE(name) decltype(&wgpu##name) name = nullptr;
  RL_WEBGPU_FUNCTIONS(RL_DECLARE)
#undef RL_DECLARE

  // Only wgpu-native has these. The second takes the run-time checks to keep in the shader.
  WGPUBool (*device_poll)(WGPUDevice, WGPUBool wait, const void* submission) = nullptr;
  WGPUShaderModule (*create_trusted_module)(WGPUDevice, const WGPUShaderModuleDescriptor*,
                                            WGPUFlags) = nullptr;

  bool is_dawn() const { return device_poll == nullptr; }
};

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

inline std::string_view text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string_view(view.data) : std::string_view(view.data, view.length);
}

}  // namespace ridgeline::webgpu
