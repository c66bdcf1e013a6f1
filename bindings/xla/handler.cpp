#include "xla/handler.h"

#include <xla/ffi/api/ffi.h>

#include <vector>

#include "core/error.h"
#include "dispatch/argument_store.h"
#include "dispatch/check.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"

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
    case ffi::DataType::U16: return Dtype::kUint16;
    case ffi::DataType::U32: return Dtype::kUint32;
    case ffi::DataType::U64: return Dtype::kUint64;
    case ffi::DataType::F64: return Dtype::kFloat64;
    default: refuse_dtype(name, concatenate(type));
  }
}

// XLA's buffers are dense and row-major.
void read_buffer(const ArrayName& name, const ffi::AnyBuffer& buffer, Device device, Tensor& tensor) {
  tensor.device = device;
  tensor.data = static_cast<std::byte*>(buffer.untyped_data());
  tensor.dtype = dtype_of(name, buffer.element_type());
  for (const int64_t size : buffer.dimensions()) tensor.shape.push_back(size);
  tensor.strides = contiguous_strides(tensor.shape);
}

// The attribute that bears an array's name says how its buffers come. It is empty for an absent array.
// Otherwise it has their count, followed for a quantised array by its format and block.
template <class NextBuffer>
void add_argument(ArgumentStore& store, size_t slot, const ffi::Dictionary& attributes, Device device,
                  NextBuffer&& next_buffer) {
  const ArrayName name = store.name(slot);
  const auto layout = value_of(attributes.get<ffi::Span<const int64_t>>(name.argument));
  if (layout.size() == 1) read_buffer(name, next_buffer(), device, store.add(slot));
  if (layout.size() != 4) return;
  if (layout[1] < 0 || layout[1] >= std::ssize(kFormats)) fail(Failure::kInvalidValue, "no such format");
  store.add_quantized(slot, {static_cast<Format>(layout[1]), layout[2], layout[3]}, layout[0] == 3,
                      [&](int /*part*/, const ArrayName& part_name, Tensor& tensor) {
                        read_buffer(part_name, next_buffer(), device, tensor);
                      });
}

AttributeValue read_attribute(const AttributeSpec& spec, const ffi::Dictionary& attributes) {
  AttributeValue value;
  switch (spec.type) {
    case AttributeType::kReal: value.real = value_of(attributes.get<double>(spec.name)); break;
    case AttributeType::kInteger:
    case AttributeType::kFlag: value.integer = value_of(attributes.get<int64_t>(spec.name)); break;
    case AttributeType::kChoice:
      value.integer = spec.index_of(value_of(attributes.get<std::string_view>(spec.name)));
      break;
    case AttributeType::kIntegers:
      for (const int64_t number : value_of(attributes.get<ffi::Span<const int64_t>>(spec.name)))
        spec.append(value.integers, number);
  }
  return value;
}

Options options_of(const ffi::Dictionary& attributes) {
  const auto number = [&](std::string_view name) {
    return static_cast<int>(value_of(attributes.get<int64_t>(name)));
  };
  return {.batch_invariant = number("batch_invariant") != 0,
          .allow_tf32 = number("allow_tf32") != 0,
          .num_sms = number("num_sms"),
          .num_threads = number("num_threads")};
}

template <class Launch>
void run(const Operation& operation, const ffi::RemainingArgs& buffers, const ffi::RemainingRets& results,
         const ffi::Dictionary& attributes, Device device, Launch&& launch) {
  ArgumentStore store(operation);
  size_t next = 0;
  for (size_t i = 0; i < operation.inputs.size(); ++i)
    add_argument(store, i, attributes, device, [&] { return value_of(buffers.get<ffi::AnyBuffer>(next++)); });
  next = 0;
  for (size_t i = 0; i < operation.results.size(); ++i)
    add_argument(store, ArgumentStore::kFirstResult + i, attributes, device,
                 [&] { return *value_of(results.get<ffi::AnyBuffer>(next++)); });
  for (const AttributeSpec& spec : operation.attributes)
    store.attributes().push_back(read_attribute(spec, attributes));

  require_results(store.arguments(), check_shapes(store.arguments()));
  launch(Program(store.arguments(), options_of(attributes)), next);
}

template <class Launch>
ffi::Error handle(const ffi::RemainingArgs& buffers, const ffi::RemainingRets& results,
                  const ffi::Dictionary& attributes, Device device, Launch&& launch) {
  std::string_view name = "ridgeline";
  try {
    name = value_of(attributes.get<std::string_view>("operation"));
    run(operation_named(name), buffers, results, attributes, device, launch);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(concatenate(name, ": ", error.what()));
  }
}

// The CPU back end has no stream, and is done when it returns.
ffi::Error on_cpu(ffi::RemainingArgs buffers, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return handle(buffers, results, attributes, {}, [](const Program& program, size_t /*results*/) {
    std::vector<std::byte> workspace(program.workspace_bytes());
    program.launch(nullptr, workspace.data());
  });
}

// XLA takes its scratch memory back at once, but gives it out again only in the stream's order.
ffi::Error on_gpu(void* stream, int32_t device, ffi::ScratchAllocator scratch, ffi::RemainingArgs buffers,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return handle(buffers, results, attributes, {DeviceKind::kCuda, device},
                [&](const Program& program, size_t /*results*/) {
                  const size_t bytes = program.workspace_bytes();
                  void* workspace = bytes == 0 ? nullptr : scratch.Allocate(bytes).value_or(nullptr);
                  if (bytes > 0 && workspace == nullptr)
                    fail(Failure::kDevice, "XLA has no room for a workspace of ", bytes, " bytes");
                  program.launch(stream, workspace);
                });
}

// A command buffer replays what it recorded, so the workspace must be one of XLA's buffers: an extra result.
ffi::Error on_gpu_recordable(void* stream, int32_t device, ffi::RemainingArgs buffers,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
  return handle(buffers, results, attributes, {DeviceKind::kCuda, device},
                [&](const Program& program, size_t own_results) {
                  const ffi::AnyBuffer last = *value_of(results.get<ffi::AnyBuffer>(results.size() - 1));
                  const size_t bytes = results.size() > own_results ? last.size_bytes() : 0;
                  if (program.workspace_bytes() > bytes) {
                    fail(Failure::kDevice, "it needs a workspace of ", program.workspace_bytes(),
                         " bytes on this GPU, but was traced with ", bytes);
                  }
                  program.launch(stream, bytes > 0 ? last.untyped_data() : nullptr);
                });
}

XLA_FFI_Error* cpu_entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(on_cpu).release();
  return handler->Call(frame);
}

XLA_FFI_Error* gpu_entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<void*>>()
                                   .Ctx<ffi::DeviceOrdinal>()
                                   .Ctx<ffi::ScratchAllocator>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(on_gpu)
                                   .release();
  return handler->Call(frame);
}

XLA_FFI_Error* recordable_entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<void*>>()
                                   .Ctx<ffi::DeviceOrdinal>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(on_gpu_recordable, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

}  // namespace

std::array<void*, 3> xla_handlers() {
  return {reinterpret_cast<void*>(&cpu_entry), reinterpret_cast<void*>(&gpu_entry),
          reinterpret_cast<void*>(&recordable_entry)};
}

}  // namespace ridgeline
