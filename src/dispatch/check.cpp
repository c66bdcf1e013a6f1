#include "dispatch/check.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/dlpack.h"
#include "dispatch/overlap.h"
#include "dispatch/quantized.h"

namespace ridgeline {
namespace {

bool takes(ArrayKind kind, Dtype dtype) {
  const auto among = [&](auto... dtypes) { return ((dtype == dtypes) || ...); };
  switch (kind) {
    case ArrayKind::kOperandOrBareFp8: return is_plain(dtype) || is_float8(dtype);
    case ArrayKind::kIndices: return among(Dtype::kInt32, Dtype::kInt64);
    case ArrayKind::kMask: return is_plain(dtype) || dtype == Dtype::kBool;
    case ArrayKind::kReal: return is_plain(dtype) || dtype == Dtype::kFloat64;
    case ArrayKind::kKey: return among(Dtype::kUint32, Dtype::kInt32);
    case ArrayKind::kCounter: return among(Dtype::kInt32, Dtype::kUint32, Dtype::kInt64);
    case ArrayKind::kUnsigned: return among(Dtype::kUint8, Dtype::kUint16, Dtype::kUint32, Dtype::kUint64);
    case ArrayKind::kBool: return dtype == Dtype::kBool;
    case ArrayKind::kAny: return true;
    default: return is_plain(dtype);
  }
}

void check_kind(std::string_view name, const Tensor& tensor, ArrayKind kind) {
  if (tensor.parts == nullptr) {
    if (!takes(kind, tensor.dtype)) refuse_dtype({name, {}, kind}, name_of(tensor.dtype));
  } else if (kind != ArrayKind::kOperand && kind != ArrayKind::kOperandOrBareFp8) {
    fail(Failure::kInvalidType, name, " is a Quantized, but must be a plain array");
  }
}

void check_quantized_result(std::string_view name, const Tensor& given, const QuantizedSpec& spec) {
  const Scheme& scheme = spec.scheme;
  if (given.parts == nullptr || given.parts->scheme != scheme ||
      given.parts->has_third != spec.has_global_scale) {
    fail(Failure::kInvalidType, name, " must be a Quantized in ", scheme.spec().name, " with block (",
         scheme.block_rows, ", ", scheme.block_columns, ") and ", spec.has_global_scale ? "a" : "no",
         scheme.is_integer() ? " zeros" : " global scale");
  }
  if (spec.has_global_scale && given.parts->third.size_from_end(1) > 1)
    fail(Failure::kInvalidValue, name,
         ".global_scale has a value for each row, but must have one for each matrix");
  const Dtype scales = given.parts->scales.dtype;
  if ((scales == Dtype::kFloat8E8m0 ? Dtype::kUint8 : scales) != spec.scale_dtype)
    fail(Failure::kInvalidType, name, ".scales is ", name_of(scales), ", but must be ",
         name_of(spec.scale_dtype));
  for_each_part(name, given, [&](const ArrayName& part_name, const Tensor& part) {
    for (int axis = 0; axis < given.rank() - 2; ++axis) {
      if (part.shape[axis] == given.shape[axis]) continue;
      fail(Failure::kInvalidValue, part_name, " has shape ", part.shape, ", but needs the leading axes of ",
           given.shape);
    }
  });
}

void check_result(const Arguments& arguments, int index, const ResultType& type) {
  const Operation& operation = *arguments.operation;
  const std::string_view name = operation.results[index].name;
  const Tensor& given = *arguments.results[index];
  if (given.device != arguments.device())
    fail(Failure::kInvalidValue, name, " is on ", given.device, ", but must be on ", arguments.device());
  if (given.parts != nullptr && !type.quantized)
    fail(Failure::kInvalidType, name,
         " is a Quantized, but the result is plain, since no format was asked for");
  if (const Dims shape = as_dims(type.shape); given.shape != shape)
    fail(Failure::kInvalidValue, name, " has shape ", given.shape, ", but the result has shape ", shape);
  if (type.quantized) return check_quantized_result(name, given, *type.quantized);
  if (given.dtype == type.dtype) return;
  const bool was_chosen =
      index == 0 && std::ranges::count(operation.attributes, "out_dtype", &AttributeSpec::name) > 0;
  fail(Failure::kInvalidType, name, " is ", name_of(given.dtype),
       was_chosen ? ", but out_dtype is " : ", but must be ", name_of(type.dtype));
}

void check_inputs(const Arguments& arguments) {
  const std::span specs = arguments.operation->inputs;
  std::string_view first_name;
  for (size_t i = 0; i < specs.size(); ++i) {
    const InputSpec& spec = specs[i];
    const Tensor* input = arguments.inputs[i];
    if (input == nullptr) {
      if (!spec.optional) fail(Failure::kInvalidType, spec.name, " is missing, but must be an array");
      continue;
    }
    check_kind(spec.name, *input, spec.kind);
    if (first_name.empty()) first_name = spec.name;
    if (input->device != arguments.device()) {
      fail(Failure::kInvalidValue, spec.name, " is on ", input->device, ", but must be on ",
           arguments.device(), " like ", first_name);
    }
  }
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

void check_apart(std::string_view name, const Tensor& written, std::string_view other_name,
                 const Tensor& other, bool may_be_same) {
  may_be_same = may_be_same && written.parts == nullptr;
  for_each_part(name, written, [&](const ArrayName& part_name, const Tensor& part) {
    for_each_part(other_name, other, [&](const ArrayName& other_part_name, const Tensor& other_part) {
      if (&part == &other_part || !overlap(part, other_part) ||
          (may_be_same && same_elements(part, other_part)))
        return;
      fail(Failure::kInvalidValue, part_name, " overlaps ", other_part_name,
           may_be_same ? ", but must be exactly that array or apart from it" : ", but must be apart from it");
    });
  });
}

}  // namespace

ResultTypes check_shapes(const Arguments& arguments) {
  const Operation& operation = *arguments.operation;
  check_inputs(arguments);
  for (size_t i = 0; i < operation.results.size(); ++i) {
    const ResultSpec& spec = operation.results[i];
    if (arguments.results[i] != nullptr) {
      check_kind(spec.name, *arguments.results[i], spec.kind);
    } else if (spec.required) {
      fail(Failure::kInvalidType, spec.name, " is missing, but must be an array");
    }
  }
  if (operation.check != nullptr) operation.check(arguments);

  const ResultTypes types = operation.results.empty() ? ResultTypes() : operation.infer(arguments);
  for (int i = 0; i < std::ssize(operation.results); ++i) {
    if (i >= types.size()) {
      if (arguments.results[i] != nullptr)
        fail(Failure::kInvalidValue, operation.results[i].name, " was given, but not asked for");
      continue;
    }
    const ResultType& type = types[i];
    if (type.quantized) check_quantizable("the result", as_dims(type.shape), type.quantized->scheme);
    if (arguments.results[i] != nullptr) check_result(arguments, i, type);
  }
  return types;
}

void require_results(const Arguments& arguments, const ResultTypes& types) {
  for (int i = 0; i < types.size(); ++i) {
    if (arguments.results[i] == nullptr)
      fail(Failure::kInvalidType, arguments.operation->results[i].name, " is missing, but must be an array");
  }
}

void check_memory(const Arguments& arguments) {
  const std::span specs = arguments.operation->inputs;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (arguments.inputs[i] != nullptr) for_each_part(specs[i].name, *arguments.inputs[i], check_address);
  }
  for_each_written(arguments, [&](std::string_view name, const Tensor& written) {
    for_each_part(name, written, check_writable);
    for_each_written(arguments, [&](std::string_view other_name, const Tensor& other) {
      check_apart(name, written, other_name, other, false);
    });
    for (size_t i = 0; i < specs.size(); ++i) {
      if (arguments.inputs[i] == nullptr || specs[i].written) continue;
      check_apart(name, written, specs[i].name, *arguments.inputs[i],
                  specs[i].may_be_out && &written == arguments.out());
    }
  });
}

}  // namespace ridgeline
