#include "xla/handler.h"

#include <xla/ffi/api/ffi.h>

#include <vector>

#include "core/error.h"
#include "ops/argument_store.h"
#include "ops/check.h"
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

Dtype dtype_of(const ArrayName& name, ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F16: return Dtype::kFloat16;
    case ffi::DataType::BF16: return Dtype::kBfloat16;
    case ffi::DataType::F32: return Dtype::kFloat32;
    case ffi::DataType::S32: return Dtype::kInt32;
    case ffi::DataType::F8E4M3FN: return Dtype::kFloat8E4m3;
    case ffi::DataType::F8E5M2: return Dtype::kFloat8E5m2;
    case ffi::DataType::F8E8M0FNU: return Dtype::kFloat8E8m0;
    case ffi::DataType::U8: return Dtype::kUint8;
    case ffi::DataType::S8: return Dtype::kInt8;
    case ffi::DataType::S64: return Dtype::kInt64;
    case ffi::DataType::PRED: return Dtype::kBool;
    default: refuse_dtype(name, concatenate(type));
  }
}

// XLA's buffers are dense and row-major.
void read_buffer(const ArrayName& name, const ffi::AnyBuffer& buffer, Tensor& tensor) {
  tensor.data = static_cast<std::byte*>(buffer.untyped_data());
  tensor.dtype = dtype_of(name, buffer.element_type());
  for (const int64_t size : buffer.dimensions()) tensor.shape.push_back(size);
  tensor.strides = contiguous_strides(tensor.shape);
}

// The attribute that bears an argument's name says how its buffers come: it is empty for an absent one, and
// otherwise their count, followed for a quantised one by its format and block.
template <class NextBuffer>
void add_argument(ArgumentStore& store, size_t slot, const ffi::Dictionary& attributes,
                  NextBuffer&& next_buffer) {
  const auto layout = value_of(attributes.get<ffi::Span<const int64_t>>(store.name(slot)));
  const auto read = [&](const ArrayName& name, Tensor& tensor) { read_buffer(name, next_buffer(), tensor); };
  if (layout.size() == 1) store.add_plain(slot, read);
  if (layout.size() != 4) return;
  if (layout[1] < 0 || layout[1] >= std::ssize(kFormats)) fail(Failure::kInvalidValue, "no such format");
  store.add_quantized(slot, {static_cast<Format>(layout[1]), layout[2], layout[3]}, layout[0] == 3,
                      [&](int /*part*/, const ArrayName& name, Tensor& tensor) { read(name, tensor); });
}

void run(const Operation& operation, const ffi::RemainingArgs& buffers, const ffi::RemainingRets& results,
         const ffi::Dictionary& attributes) {
  ArgumentStore store(operation);
  size_t next = 0;
  for (size_t i = 0; i < operation.inputs.size(); ++i)
    add_argument(store, i, attributes, [&] { return value_of(buffers.get<ffi::AnyBuffer>(next++)); });
  next = 0;
  add_argument(store, ArgumentStore::kOut, attributes,
               [&] { return *value_of(results.get<ffi::AnyBuffer>(next++)); });
  if (next < results.size()) {
    store.add_plain(ArgumentStore::kSecond, [&](const ArrayName& name, Tensor& tensor) {
      read_buffer(name, *value_of(results.get<ffi::AnyBuffer>(next)), tensor);
    });
  }
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    const AttributeSpec& spec = operation.attributes[i];
    if (spec.is_choice()) {
      store.attributes()[i].choice = spec.index_of(value_of(attributes.get<std::string_view>(spec.name)));
    } else {
      store.attributes()[i].number = value_of(attributes.get<double>(spec.name));
    }
  }

  if (store.arguments().out == nullptr) fail(Failure::kInvalidType, "out is missing");
  check_shapes(operation, store.arguments());
  const Options options{.num_threads = static_cast<int>(value_of(attributes.get<int64_t>("num_threads")))};
  const Program program(operation, store.arguments(), options);
  // The CPU back end has no stream, and is done when it returns.
  std::vector<std::byte> workspace(program.workspace_bytes());
  program.launch(nullptr, workspace.data());
}

ffi::Error handle(ffi::RemainingArgs buffers, ffi::RemainingRets results, ffi::Dictionary attributes) {
  std::string_view name = "ridgeline";
  try {
    const auto index = value_of(attributes.get<int64_t>("operation"));
    if (index < 0 || index >= std::ssize(all_operations())) fail(Failure::kInvalidValue, "no such operation");
    name = all_operations()[index]->name;
    run(*all_operations()[index], buffers, results, attributes);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(concatenate(name, ": ", error.what()));
  }
}

XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(handle).release();
  return handler->Call(frame);
}

}  // namespace

void* xla_cpu_handler() { return reinterpret_cast<void*>(&entry); }

}  // namespace ridgeline
