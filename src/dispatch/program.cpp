#include "dispatch/program.h"

#include "backend/cpu/backend.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "dispatch/check.h"

#ifdef RIDGELINE_WITH_CUDA
#include "backend/cuda/backend.h"
#endif
#ifdef RIDGELINE_WITH_WEBGPU
#include "backend/webgpu/backend.h"
#endif

namespace ridgeline {

const Backend* backend_for(DeviceKind kind) {
#ifdef RIDGELINE_WITH_CUDA
  if (kind == DeviceKind::kCuda) return &gpu::backend();
#endif
#ifdef RIDGELINE_WITH_WEBGPU
  if (kind == DeviceKind::kWebGpu) return &webgpu::backend();
#endif
  return kind == DeviceKind::kCpu ? &cpu::backend() : nullptr;
}

std::byte* aligned_workspace(void* workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  return static_cast<std::byte*>(workspace) + (round_up(address, kWorkspaceAlignment) - address);
}

const Backend& required_backend(Device device) {
  if (const Backend* backend = backend_for(device.kind)) return *backend;
  fail(Failure::kUnsupportedDevice, "the arrays are on ", device,
       device.kind == DeviceKind::kCuda
           ? ", but this build has no GPU kernels; reinstall with nvcc on the PATH"
           : ", but this build has no back end for it");
}

const DeviceMemory& required_memory(Device device) {
  if (const DeviceMemory* memory = required_backend(device).memory()) return *memory;
  fail(Failure::kUnsupportedDevice, "ridgeline allocates only on a WebGPU device, not on ", device);
}

Program::Program(const Arguments& arguments, const Options& options, std::byte* temporaries)
    : arguments_(arguments),
      device_(arguments.device()),
      backend_(&required_backend(device_)),
      options_(options),
      temporaries_(temporaries) {
  if (options.num_sms < 0 || options.num_threads < 0) {
    fail(Failure::kInvalidValue, "num_sms is ", options.num_sms, " and num_threads is ", options.num_threads,
         ", but neither may be negative");
  }
  const auto check_support = [&](std::string_view name, const Tensor* tensor) {
    if (tensor == nullptr || backend_->supports(*tensor)) return;
    fail(Failure::kUnsupportedDevice, name, " is ",
         tensor->parts != nullptr ? "a Quantized" : name_of(tensor->dtype), ", which is not supported on ",
         device_);
  };
  const Operation& operation = *arguments.operation;
  for (size_t i = 0; i < operation.inputs.size(); ++i)
    check_support(operation.inputs[i].name, arguments.inputs[i]);
  for (size_t i = 0; i < operation.results.size(); ++i)
    check_support(operation.results[i].name, arguments.results[i]);
  // An empty quantised array may still have scales.
  bool writes = false;
  for_each_written(arguments, [&](std::string_view /*name*/, const Tensor& tensor) {
    writes = writes || !tensor.empty() || tensor.parts != nullptr;
  });
  if (writes) arguments.operation->lower(arguments, *this);
}

Plan Program::plan(const Problem& problem) const {
  if (!backend_->supports(problem))
    fail(Failure::kUnsupportedDevice, "this call is not supported on ", device_,
         ", which has no kernel for it");
  return backend_->plan(problem, device_.index, options_);
}

Tensor Program::temporary(const Dims& shape, Dtype dtype) {
  Tensor tensor{.data = temporaries_ == nullptr ? placeholder_address() : temporaries_ + temporary_bytes_,
                .dtype = dtype,
                .device = device_,
                .shape = shape,
                .strides = contiguous_strides(shape)};
  auto bytes = static_cast<size_t>(size_of(dtype));
  for (const int64_t size : shape) bytes *= static_cast<size_t>(size);
  temporary_bytes_ += round_up(bytes, kWorkspaceAlignment);
  return tensor;
}

Tensor Program::temporary(const Dims& shape, const QuantizedSpec& spec, Quantized& parts) {
  const auto types = parts_of({.shape = as_sizes(shape), .quantized = spec});
  parts.scheme = spec.scheme;
  parts.has_third = spec.has_global_scale;
  for (int i = 0; i < types.size(); ++i) parts.part(i) = temporary(as_dims(types[i].shape), types[i].dtype);
  Tensor tensor;
  assemble_quantized("a temporary", parts, tensor);
  return tensor;
}

void Program::launch(void* stream, void* workspace) const {
  std::byte* scratch = aligned_workspace(workspace) + temporary_bytes_;
  if (temporary_bytes_ == 0) return launch_steps(stream, scratch);
  placed_in(workspace).launch_steps(stream, scratch);
}

void Program::launch_steps(void* stream, std::byte* scratch) const {
  for (const Step& step : steps_) backend_->launch(step.problem, step.plan, device_.index, stream, scratch);
}

std::vector<KernelEstimate> Program::kernels() const {
  if (steps_.empty()) return {};
  const auto main_step =
      std::ranges::find_if(steps_, [](const Step& step) { return has_choice_of_kernels(step.problem); });
  return backend_->kernels((main_step != steps_.end() ? *main_step : steps_.front()).problem, device_.index,
                           options_);
}

}  // namespace ridgeline
