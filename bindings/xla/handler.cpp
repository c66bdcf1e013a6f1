#include "xla/handler.h"

#include <xla/ffi/api/ffi.h>

#include "core/error.h"
#include "ops/dlpack.h"
#include "ops/program.h"

namespace ridgeline {
namespace {

namespace ffi = xla::ffi;

template <class T>
T value_of(const ffi::ErrorOr<T>& found) {
  if (!found.has_value()) fail(Failure::kInvalidValue, found.error().message());
  return found.value();
}

Dtype dtype_of(std::string_view name, ffi::DataType type) {
  if (type == ffi::DataType::F16) return Dtype::kFloat16;
  if (type == ffi::DataType::BF16) return Dtype::kBfloat16;
  if (type == ffi::DataType::F32) return Dtype::kFloat32;
  refuse_dtype(name, concatenate(type));
}

// XLA's buffers are dense and row-major.
void read_buffer(std::string_view name, const ffi::AnyBuffer& buffer, Tensor& tensor) {
  tensor.data = static_cast<std::byte*>(buffer.untyped_data());
  tensor.dtype = dtype_of(name, buffer.element_type());
  for (const int64_t size : buffer.dimensions()) tensor.shape.push_back(size);
  tensor.strides = contiguous_strides(tensor.shape);
}

void run(const Operation& operation, const ffi::RemainingArgs& buffers, const ffi::AnyBuffer& result,
         const ffi::Dictionary& attributes) {
  Arguments arguments;
  std::array<Tensor, kMaxInputs> inputs;
  const auto present = value_of(attributes.get<int64_t>("present"));
  for (size_t i = 0, next = 0; i < operation.inputs.size(); ++i) {
    if ((present >> i & 1) == 0) continue;
    read_buffer(operation.inputs[i].name, value_of(buffers.get<ffi::AnyBuffer>(next++)), inputs[i]);
    arguments.inputs[i] = &inputs[i];
  }
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    const AttributeSpec& spec = operation.attributes[i];
    if (spec.is_choice()) {
      arguments.attributes[i].choice = spec.index_of(value_of(attributes.get<std::string_view>(spec.name)));
    } else {
      arguments.attributes[i].number = value_of(attributes.get<double>(spec.name));
    }
  }
  Tensor out;
  read_buffer("out", result, out);
  arguments.out = &out;

  check_shapes(operation, arguments);
  const Options options{.num_threads = static_cast<int>(value_of(attributes.get<int64_t>("num_threads")))};
  // The CPU back end has no stream and needs no workspace.
  make_program(operation, arguments, options).launch(nullptr, nullptr);
}

ffi::Error handle(ffi::RemainingArgs buffers, ffi::Result<ffi::AnyBuffer> result,
                  ffi::Dictionary attributes) {
  std::string_view name = "ridgeline";
  try {
    const auto index = value_of(attributes.get<int64_t>("operation"));
    if (index < 0 || index >= std::ssize(all_operations())) fail(Failure::kInvalidValue, "no such operation");
    name = all_operations()[index]->name;
    run(*all_operations()[index], buffers, *result, attributes);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(concatenate(name, ": ", error.what()));
  }
}

XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind().RemainingArgs().Ret<ffi::AnyBuffer>().Attrs().To(handle).release();
  return handler->Call(frame);
}

}  // namespace

void* xla_cpu_handler() { return reinterpret_cast<void*>(&entry); }

}  // namespace ridgeline
