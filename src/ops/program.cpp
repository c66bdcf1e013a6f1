#include "ops/program.h"

#include "core/arithmetic.h"
#include "core/error.h"
#include "cpu/backend.h"
#include "ops/overlap.h"

#ifdef RIDGELINE_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace ridgeline {
namespace {

void check_address(std::string_view name, const Tensor& tensor) {
  if (tensor.empty()) return;
  if (tensor.data == nullptr)
    fail(Failure::kInvalidValue, name, " has shape ", tensor.shape, " but no memory");
  if (tensor.device.kind != DeviceKind::kCpu &&
      reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    fail(Failure::kInvalidValue, name, " is at ", tensor.data,
         ", but on a GPU its address must be a multiple of ", size_of(tensor.dtype));
  }
}

}  // namespace

const Backend* backend_for(DeviceKind kind) {
#ifdef RIDGELINE_WITH_CUDA
  if (kind == DeviceKind::kCuda) return &gpu::backend();
#endif
  return kind == DeviceKind::kCpu ? &cpu::backend() : nullptr;
}

Program::Program(Device device, const Options& options)
    : backend_(backend_for(device.kind)), device_(device), options_(options) {
  if (backend_ == nullptr) {
    fail(Failure::kUnsupportedDevice, "the arrays are on ", device,
         ", but this build has no GPU kernels; reinstall with nvcc on the PATH");
  }
}

void Program::launch(void* stream, void* workspace) const {
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  std::byte* aligned =
      static_cast<std::byte*>(workspace) + (round_up(address, kWorkspaceAlignment) - address);
  for (const Step& step : steps_) backend_->launch(step.problem, step.plan, device_.index, stream, aligned);
}

std::vector<KernelEstimate> Program::kernels() const {
  if (steps_.empty()) return {};
  return backend_->kernels(steps_.front().problem, device_.index, options_);
}

ResultSpec check_shapes(const Operation& operation, const Arguments& arguments) {
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    const InputSpec& spec = operation.inputs[i];
    const Tensor* input = arguments.inputs[i];
    if (input == nullptr && !spec.optional)
      fail(Failure::kInvalidType, spec.name, " is missing, but must be an array");
    if (input != nullptr && input->device != arguments.inputs[0]->device) {
      fail(Failure::kInvalidValue, spec.name, " is on ", input->device, ", but must be on ",
           arguments.inputs[0]->device, " like ", operation.inputs[0].name);
    }
  }
  const ResultSpec result = operation.infer(arguments);
  if (const Tensor* out = arguments.out) {
    if (out->device != result.device) {
      fail(Failure::kInvalidValue, "out is on ", out->device, ", but must be on ", result.device);
    }
    if (out->shape != result.shape) {
      fail(Failure::kInvalidValue, "out has shape ", out->shape, ", but the result has shape ", result.shape);
    }
    if (out->dtype != result.dtype) {
      fail(Failure::kInvalidType, "out is ", name_of(out->dtype), ", but out_dtype is ",
           name_of(result.dtype));
    }
  }
  return result;
}

void check_memory(const Operation& operation, const Arguments& arguments) {
  const Tensor& out = *arguments.out;
  check_address("out", out);
  if (out.read_only) fail(Failure::kInvalidValue, "out is read-only, but must be writable");
  if (overlaps_itself(out)) {
    fail(Failure::kInvalidValue, "out has shape ", out.shape, " and strides ", out.strides,
         ", but its elements must not share memory");
  }
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    const InputSpec& spec = operation.inputs[i];
    const Tensor* input = arguments.inputs[i];
    if (input == nullptr) continue;
    check_address(spec.name, *input);
    if (overlap(out, *input) && !(spec.may_be_out && same_elements(out, *input))) {
      fail(Failure::kInvalidValue, "out overlaps ", spec.name,
           spec.may_be_out ? ", but must be exactly that array or apart from it"
                           : ", but must be apart from it");
    }
  }
}

Program make_program(const Operation& operation, const Arguments& arguments, const Options& options) {
  if (options.num_sms < 0 || options.num_threads < 0) {
    fail(Failure::kInvalidValue, "num_sms is ", options.num_sms, " and num_threads is ", options.num_threads,
         ", but neither may be negative");
  }
  Program program(arguments.out->device, options);
  if (!arguments.out->empty()) operation.lower(arguments, program);
  return program;
}

}  // namespace ridgeline
