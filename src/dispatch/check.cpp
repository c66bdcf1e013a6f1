#include "dispatch/check.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/overlap.h"

namespace ridgeline {
namespace {

bool takes(InputKind kind, Dtype dtype) {
  const auto among = [&](auto... dtypes) { return ((dtype == dtypes) || ...); };
  switch (kind) {
    case InputKind::kOperandOrBareFp8: return is_plain(dtype) || is_float8(dtype);
    case InputKind::kIndices: return among(Dtype::kInt32, Dtype::kInt64);
    case InputKind::kMask: return is_plain(dtype) || dtype == Dtype::kBool;
    case InputKind::kReal: return is_plain(dtype) || dtype == Dtype::kFloat64;
    case InputKind::kKey: return among(Dtype::kUint32, Dtype::kInt32);
    case InputKind::kCounter: return among(Dtype::kInt32, Dtype::kUint32, Dtype::kInt64);
    case InputKind::kUnsigned: return among(Dtype::kUint8, Dtype::kUint16, Dtype::kUint32, Dtype::kUint64);
    case InputKind::kBool: return dtype == Dtype::kBool;
    default: return is_plain(dtype);
  }
}

void check_kind(std::string_view name, const Tensor& tensor, InputKind kind) {
  if (tensor.parts == nullptr) {
    if (!takes(kind, tensor.dtype)) refuse_dtype({name, {}, kind}, name_of(tensor.dtype));
  } else if (kind != InputKind::kOperand && kind != InputKind::kOperandOrBareFp8) {
    fail(Failure::kInvalidType, name, " is a Quantized, but must be a plain array");
  }
}

void check_quantized_out(const Tensor& out, const QuantizedSpec& spec) {
  const Scheme& scheme = spec.scheme;
  if (out.parts == nullptr || out.parts->scheme != scheme ||
      out.parts->has_global_scale != spec.has_global_scale) {
    fail(Failure::kInvalidType, "out must be a Quantized in ", scheme.spec().name, " with block (",
         scheme.block_rows, ", ", scheme.block_columns, ") and ", spec.has_global_scale ? "a" : "no",
         " global scale");
  }
  const Quantized& parts = *out.parts;
  if ((parts.scales.dtype == Dtype::kFloat8E8m0 ? Dtype::kUint8 : parts.scales.dtype) != spec.scale_dtype) {
    fail(Failure::kInvalidType, "out.scales is ", name_of(parts.scales.dtype), ", but must be ",
         name_of(spec.scale_dtype));
  }
  for_each_part("out", out, [&](const ArrayName& name, const Tensor& part) {
    for (int axis = 0; axis < out.rank() - 2; ++axis) {
      if (part.shape[axis] == out.shape[axis]) continue;
      fail(Failure::kInvalidValue, name, " has shape ", part.shape, ", but needs the leading axes of ",
           out.shape);
    }
  });
}

void check_out(const Operation& operation, const Tensor& out, const ResultSpec& result) {
  if (out.device != result.device) {
    fail(Failure::kInvalidValue, "out is on ", out.device, ", but must be on ", result.device);
  }
  if (out.parts != nullptr && !result.quantized)
    fail(Failure::kInvalidType, "out is a Quantized, but the result is plain, since no format was asked for");
  if (out.shape != result.shape) {
    fail(Failure::kInvalidValue, "out has shape ", out.shape, ", but the result has shape ", result.shape);
  }
  if (result.quantized) return check_quantized_out(out, *result.quantized);
  if (out.dtype != result.dtype) {
    const bool has_out_dtype =
        std::ranges::count(operation.attributes, "out_dtype", &AttributeSpec::name) > 0;
    fail(Failure::kInvalidType, "out is ", name_of(out.dtype),
         has_out_dtype ? ", but out_dtype is " : ", but must be ", name_of(result.dtype));
  }
}

void check_second(std::string_view name, const Tensor& second, const ResultSpec& result) {
  if (!result.second) fail(Failure::kInvalidValue, name, " was given, but not asked for");
  if (second.device != result.device)
    fail(Failure::kInvalidValue, name, " is on ", second.device, ", but must be on ", result.device);
  if (second.shape != result.second->shape)
    fail(Failure::kInvalidValue, name, " has shape ", second.shape, ", but must be ", result.second->shape);
  if (second.dtype != result.second->dtype)
    fail(Failure::kInvalidType, name, " is ", name_of(second.dtype), ", but must be ",
         name_of(result.second->dtype));
}

void check_address(const ArrayName& name, const Tensor& tensor) {
  if (tensor.data == nullptr && !tensor.empty())
    fail(Failure::kInvalidValue, name, " has shape ", tensor.shape, " but no memory");
  if (tensor.device.kind != DeviceKind::kCpu &&
      reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0 && !tensor.empty()) {
    fail(Failure::kInvalidValue, name, " is at ", tensor.data,
         ", but on a GPU its address must be a multiple of ", size_of(tensor.dtype));
  }
}

void check_writable(const ArrayName& name, const Tensor& out) {
  check_address(name, out);
  if (out.read_only) fail(Failure::kInvalidValue, name, " is read-only, but must be writable");
  if (overlaps_itself(out)) {
    fail(Failure::kInvalidValue, name, " has shape ", out.shape, " and strides ", out.strides,
         ", but its elements must not share memory");
  }
}

void check_apart(const Tensor& out, const ArrayName& name, const Tensor& other, bool may_be_out) {
  for_each_part("out", out, [&](const ArrayName& out_name, const Tensor& part) {
    if (&part == &other || !overlap(part, other) || (may_be_out && same_elements(part, other))) return;
    fail(Failure::kInvalidValue, out_name, " overlaps ", name,
         may_be_out ? ", but must be exactly that array or apart from it" : ", but must be apart from it");
  });
}

}  // namespace

ResultSpec check_shapes(const Operation& operation, const Arguments& arguments) {
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    const InputSpec& spec = operation.inputs[i];
    const Tensor* input = arguments.inputs[i];
    if (input == nullptr) {
      if (!spec.optional) fail(Failure::kInvalidType, spec.name, " is missing, but must be an array");
      continue;
    }
    check_kind(spec.name, *input, spec.kind);
    if (arguments.inputs[0] != nullptr && input->device != arguments.inputs[0]->device) {
      fail(Failure::kInvalidValue, spec.name, " is on ", input->device, ", but must be on ",
           arguments.inputs[0]->device, " like ", operation.inputs[0].name);
    }
  }
  if (arguments.out != nullptr) check_kind("out", *arguments.out, operation.out_kind);
  const ResultSpec result = operation.infer(arguments);
  if (arguments.out != nullptr) check_out(operation, *arguments.out, result);
  if (arguments.second != nullptr) check_second(operation.second_name, *arguments.second, result);
  return result;
}

void check_memory(const Operation& operation, const Arguments& arguments) {
  const Tensor& out = *arguments.out;
  for_each_part("out", out, [&](const ArrayName& name, const Tensor& part) {
    check_writable(name, part);
    if (out.parts != nullptr) check_apart(out, name, part, false);
  });
  const Tensor* second = arguments.second;
  if (second != nullptr) {
    check_writable({operation.second_name}, *second);
    check_apart(out, {operation.second_name}, *second, false);
  }
  const Span out_span = span_of(out);
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    const InputSpec& spec = operation.inputs[i];
    if (arguments.inputs[i] == nullptr) continue;
    for_each_part(spec.name, *arguments.inputs[i], [&](const ArrayName& name, const Tensor& part) {
      check_address(name, part);
      if (second != nullptr && overlap(*second, part))
        fail(Failure::kInvalidValue, operation.second_name, " overlaps ", name,
             ", but must be apart from it");
      if (out.parts == nullptr && !out_span.meets(span_of(part))) return;
      check_apart(out, name, part, spec.may_be_out && out.parts == nullptr);
    });
  }
}

}  // namespace ridgeline
