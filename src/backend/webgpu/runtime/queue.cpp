#include "backend/webgpu/runtime/queue.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/small_vector.h"

namespace ridgeline::webgpu {
namespace {

constexpr int kDispatchesPerSubmission = 32;
constexpr size_t kUniformAlignment = 256;
constexpr size_t kMostParamBytes = 1024;

}  // namespace

Queue::Queue(const Connection& connection) : connection_(connection), api_(connection.api()) {
  const WGPUBufferDescriptor descriptor{.usage = WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst,
                                        .size = kDispatchesPerSubmission * kMostParamBytes};
  params_buffer_ = api_.DeviceCreateBuffer(connection.device(), &descriptor);
}

Pipeline Queue::compile(std::string_view label, std::string_view source,
                        std::span<const Binding> bindings) const {
  std::vector<WGPUBindGroupLayoutEntry> entries;
  const auto add = [&](WGPUBufferBindingType type) {
    entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                       .visibility = WGPUShaderStage_Compute,
                       .buffer = {.type = type}});
  };
  add(WGPUBufferBindingType_Uniform);
  for (const Binding& binding : bindings)
    add(binding.writable ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_ReadOnlyStorage);

  WGPUDevice device = connection_.device();
  WGPUShaderModule module = nullptr;
  std::string error = connection_.error_of([&] {
    WGPUShaderSourceWGSL wgsl{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(source)};
    const WGPUShaderModuleDescriptor descriptor{&wgsl.chain, view_of(label)};
    module = api_.create_trusted_module != nullptr ? api_.create_trusted_module(device, &descriptor, 0)
                                                   : api_.DeviceCreateShaderModule(device, &descriptor);
  });
  Pipeline pipeline;
  if (error.empty()) {
    error = connection_.error_of([&] {
      const WGPUBindGroupLayoutDescriptor group{.entryCount = entries.size(), .entries = entries.data()};
      pipeline.layout = api_.DeviceCreateBindGroupLayout(device, &group);
      const WGPUPipelineLayoutDescriptor groups{.bindGroupLayoutCount = 1,
                                                .bindGroupLayouts = &pipeline.layout};
      const WGPUComputePipelineDescriptor descriptor{
          .label = view_of(label),
          .layout = api_.DeviceCreatePipelineLayout(device, &groups),
          .compute = {.module = module, .entryPoint = view_of("main")}};
      pipeline.handle = api_.DeviceCreateComputePipeline(device, &descriptor);
      api_.PipelineLayoutRelease(descriptor.layout);
    });
  }
  api_.ShaderModuleRelease(module);
  if (!error.empty()) fail(Failure::kDevice, "the WebGPU kernel '", label, "' did not compile: ", error);
  return pipeline;
}

WGPUCommandEncoder Queue::encoder() {
  if (encoder_ == nullptr) encoder_ = api_.DeviceCreateCommandEncoder(connection_.device(), nullptr);
  return encoder_;
}

void Queue::end_pass() {
  if (pass_ == nullptr) return;
  api_.ComputePassEncoderEnd(pass_);
  api_.ComputePassEncoderRelease(std::exchange(pass_, nullptr));
}

void Queue::dispatch(const Pipeline& pipeline, std::span<const Binding> bindings,
                     std::span<const uint32_t> params, int64_t workgroups) {
  const size_t bytes = round_up(params.size_bytes(), kUniformAlignment);
  if (bytes > kMostParamBytes) throw std::logic_error("a WebGPU kernel has too many parameters");
  SmallVector<WGPUBindGroupEntry, 16> entries;
  entries.push_back({.buffer = params_buffer_, .offset = params_.size() * sizeof(uint32_t), .size = bytes});
  for (const Binding& binding : bindings)
    entries.push_back(
        {nullptr, static_cast<uint32_t>(entries.size()), binding.buffer, binding.offset, binding.size});
  const WGPUBindGroupDescriptor descriptor{.layout = pipeline.layout,
                                           .entryCount = static_cast<size_t>(entries.size()),
                                           .entries = entries.begin()};
  WGPUBindGroup group = api_.DeviceCreateBindGroup(connection_.device(), &descriptor);
  // wgpu-native ends the process if an invalid command is submitted.
  connection_.check();
  params_.insert(params_.end(), params.begin(), params.end());
  params_.resize(round_up(params_.size(), kUniformAlignment / sizeof(uint32_t)));

  if (pass_ == nullptr) pass_ = api_.CommandEncoderBeginComputePass(encoder(), nullptr);
  api_.ComputePassEncoderSetPipeline(pass_, pipeline.handle);
  api_.ComputePassEncoderSetBindGroup(pass_, 0, group, 0, nullptr);
  api_.ComputePassEncoderDispatchWorkgroups(pass_, static_cast<uint32_t>(std::min(workgroups, kGridWidth)),
                                            static_cast<uint32_t>(ceil_div(workgroups, kGridWidth)), 1);
  api_.BindGroupRelease(group);
  if (++dispatches_ == kDispatchesPerSubmission) submit();
}

void Queue::copy(WGPUBuffer from, uint64_t from_offset, WGPUBuffer to, uint64_t to_offset, uint64_t bytes) {
  end_pass();
  api_.CommandEncoderCopyBufferToBuffer(encoder(), from, from_offset, to, to_offset, bytes);
}

// The write of the parameters is ordered after earlier submissions, so one buffer serves them all.
void Queue::submit() {
  if (encoder_ == nullptr) return;
  end_pass();
  WGPUCommandBuffer commands = api_.CommandEncoderFinish(encoder_, nullptr);
  api_.CommandEncoderRelease(std::exchange(encoder_, nullptr));
  connection_.check();
  if (!params_.empty())
    api_.QueueWriteBuffer(connection_.queue(), params_buffer_, 0, params_.data(),
                          params_.size() * sizeof(uint32_t));
  api_.QueueSubmit(connection_.queue(), 1, &commands);
  api_.CommandBufferRelease(commands);
  params_.clear();
  dispatches_ = 0;
}

void Queue::finish() {
  encoder();  // Even an empty submission sends the writes that are pending.
  submit();
  bool done = false;
  const auto receive = [](WGPUQueueWorkDoneStatus, WGPUStringView, void* flag, void*) {
    *static_cast<bool*>(flag) = true;
  };
  connection_.wait(
      api_.QueueOnSubmittedWorkDone(connection_.queue(),
                                    {nullptr, WGPUCallbackMode_AllowProcessEvents, receive, &done, nullptr}),
      done);
  connection_.check();
}

}  // namespace ridgeline::webgpu
