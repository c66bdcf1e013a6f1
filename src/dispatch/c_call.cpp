#include "dispatch/c_call.h"

#include <cstdio>

#include "dispatch/argument_store.h"
#include "dispatch/check.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"

namespace ridgeline {
namespace {

// The buffer has a fixed size, so that reporting a failure cannot itself fail.
thread_local char error_text[1024];

Scheme scheme_of(const rl_quantization& quantization) {
  if (quantization.format < 1 || quantization.format > std::ssize(kFormats))
    fail(Failure::kInvalidValue, "quantization.format is ", quantization.format, ", but must be 1 to ",
         kFormats.size());
  return {static_cast<Format>(quantization.format - 1), quantization.block_rows, quantization.block_columns};
}

// An array NAME is quantised if there is a field NAME_quantization.
void take_array(ArgumentStore& store, size_t slot, CFields& fields) {
  const ArrayName name = store.name(slot);
  const auto* array = fields.take<const DLTensor*>(name.argument);
  const auto* quantization = fields.take<const rl_quantization*>(name.argument, "_quantization");
  if (array == nullptr) return;
  if (quantization == nullptr) return read_dlpack(name, *array, store.add(slot));
  const Scheme scheme = scheme_of(*quantization);
  if ((scheme.is_integer() ? quantization->global_scale : quantization->zeros) != nullptr) {
    fail(Failure::kInvalidValue, name, " has ", scheme.is_integer() ? "a global_scale" : "zeros", ", but ",
         scheme.spec().name, " has none");
  }
  const std::array parts = {array, quantization->scales,
                            scheme.is_integer() ? quantization->zeros : quantization->global_scale};
  store.add_quantized(slot, scheme, parts[2] != nullptr,
                      [&](int part, const ArrayName& part_name, Tensor& tensor) {
                        if (parts[part] == nullptr)
                          fail(Failure::kInvalidType, part_name, " is missing, but must be an array");
                        read_dlpack(part_name, *parts[part], tensor);
                      });
}

AttributeValue take_attribute(const AttributeSpec& spec, CFields& fields) {
  if (spec.type == AttributeType::kReal) return {.real = fields.take<double>(spec.name)};
  if (spec.type == AttributeType::kIntegers) return {.integers = fields.take<Integers>(spec.name)};
  const auto value = fields.take<int64_t>(spec.name);
  if (spec.type == AttributeType::kChoice) {
    if (value < 0 || value >= std::ssize(spec.choices))
      fail(Failure::kInvalidValue, spec.name, " is ", value, ", but must be 0 to ", spec.choices.size() - 1);
    if (spec.choices[value].empty())
      fail(Failure::kInvalidValue, spec.name, " is ", value, ", which this operation does not take");
  }
  return {.integer = value};
}

// A C caller asks for a quantised result by passing one, so the format attribute comes from that.
void describe_quantized_result(ArgumentStore& store, const ResultSpec& result, const Scheme& scheme) {
  for (int i = 0; const AttributeSpec& spec : store.operation().attributes) {
    AttributeValue& value = store.attributes()[i++];
    if (spec.name == result.format_attribute) value.integer = spec.index_of(scheme.spec().name);
  }
}

void take_arguments(ArgumentStore& store, CFields& fields) {
  const Operation& operation = store.operation();
  if (operation.adapt_c_fields != nullptr) operation.adapt_c_fields(fields);
  bool constant = false;
  for (const std::string_view name : {"constant_weight", "constant_weights", "constant_b"})
    constant |= fields.take<int64_t>(name) != 0;
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    take_array(store, i, fields);
    if (constant && operation.inputs[i].is_weight) store.declare_constant(i);
  }
  for (const AttributeSpec& spec : operation.attributes)
    store.attributes().push_back(take_attribute(spec, fields));
  for (size_t i = 0; i < operation.results.size(); ++i) {
    take_array(store, ArgumentStore::kFirstResult + i, fields);
    if (const Tensor* result = store.arguments().results[i]; result != nullptr && result->parts != nullptr)
      describe_quantized_result(store, operation.results[i], result->parts->scheme);
  }
  fields.check_all_taken();
}

rl_status status_of(Failure failure) {
  switch (failure) {
    case Failure::kInvalidValue: return RL_INVALID_VALUE;
    case Failure::kInvalidType: return RL_INVALID_TYPE;
    case Failure::kUnsupportedDevice: return RL_UNSUPPORTED_DEVICE;
    case Failure::kDevice: return RL_DEVICE_ERROR;
  }
  return RL_INTERNAL_ERROR;
}

}  // namespace

void execute(const Operation& operation, const rl_context* given, CFields& fields,
             std::optional<size_t*> workspace_size) {
  const rl_context context = given != nullptr ? read_struct("context", given) : rl_context{};
  if (workspace_size == nullptr) fail(Failure::kInvalidValue, "size is null");
  ArgumentStore store(operation);
  take_arguments(store, fields);
  const Arguments& arguments = store.arguments();
  require_results(arguments, check_shapes(arguments));
  if (static_cast<int>(context.device.device_type) != 0) {
    if (const Device device = device_from_dlpack({"context"}, context.device); device != arguments.device())
      fail(Failure::kInvalidValue, "the arrays are on ", arguments.device(), ", but the context is for ",
           device);
  }
  if (!workspace_size) check_memory(arguments);
  const Program program(arguments, {.batch_invariant = context.batch_invariant != 0,
                                    .allow_tf32 = context.allow_tf32 != 0,
                                    .num_sms = context.num_sms,
                                    .num_threads = context.num_threads});
  if (workspace_size) {
    **workspace_size = program.workspace_bytes();
    return;
  }
  const size_t available = context.workspace == nullptr ? 0 : context.workspace_size;
  if (available < program.workspace_bytes()) {
    fail(Failure::kInvalidValue, "the workspace has ", available, " bytes, but this call needs ",
         program.workspace_bytes());
  }
  program.launch(context.stream, context.workspace);
}

rl_status report_current_exception(std::string_view operation) noexcept {
  const auto report = [&](rl_status status, const char* text) {
    std::snprintf(error_text, sizeof(error_text), "%.*s: %s", static_cast<int>(operation.size()),
                  operation.data(), text);
    return status;
  };
  try {
    throw;
  } catch (const Exception& error) {
    return report(status_of(error.failure()), error.what());
  } catch (const std::bad_alloc&) {
    return report(RL_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(RL_INTERNAL_ERROR, error.what());
  }
}

}  // namespace ridgeline

const char* rl_version() { return RIDGELINE_VERSION; }

const char* rl_last_error() { return ridgeline::error_text; }
