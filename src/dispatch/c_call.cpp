#include "dispatch/c_call.h"

#include <cstdio>

#include "dispatch/argument_store.h"
#include "dispatch/check.h"
#include "dispatch/dlpack.h"
#include "dispatch/program.h"

namespace ridgeline {
namespace {

// Fixed, so that reporting a failure cannot itself fail.
thread_local char error_text[1024];

constexpr size_t kFirstContextSize = offsetof(rl_context, num_threads) + sizeof(int32_t);
constexpr size_t kFirstQuantizationSize = offsetof(rl_quantization, power_of_two) + sizeof(int32_t);

void add_array(ArgumentStore& store, size_t slot, const Given& given) {
  if (given.array == nullptr) return;
  if (given.quantization == nullptr)
    return store.add_plain(
        slot, [&](const ArrayName& name, Tensor& tensor) { read_dlpack(name, *given.array, tensor); });
  const rl_quantization quantization = read_quantization(given.quantization);
  const std::array parts = {given.array, quantization.scales, quantization.global_scale};
  store.add_quantized(
      slot,
      {static_cast<Format>(quantization.format - 1), quantization.block_rows, quantization.block_columns},
      quantization.global_scale != nullptr, [&](int part, const ArrayName& name, Tensor& tensor) {
        if (parts[part] == nullptr) fail(Failure::kInvalidType, name, " is missing, but must be an array");
        read_dlpack(name, *parts[part], tensor);
      });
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

rl_quantization read_quantization(const rl_quantization* given) {
  const rl_quantization quantization = read_versioned("quantization", given, kFirstQuantizationSize);
  if (given != nullptr && (quantization.format < 1 || quantization.format > std::ssize(kFormats)))
    fail(Failure::kInvalidValue, "quantization.format is ", quantization.format, ", but must be 1 to ",
         kFormats.size());
  return quantization;
}

void execute(const Operation& operation, const Request& request, const Given& out,
             std::initializer_list<Given> inputs, const Attributes& attributes, const DLTensor* second) {
  const rl_context context = read_versioned("context", request.context, kFirstContextSize);
  if (out.array == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  if (!request.run && request.workspace_size == nullptr) fail(Failure::kInvalidValue, "size is null");

  ArgumentStore store(operation);
  for (size_t i = 0; i < inputs.size(); ++i) {
    add_array(store, i, inputs.begin()[i]);
    if (inputs.begin()[i].constant) store.declare_constant(i);
  }
  for (size_t i = 0; i < operation.attributes.size(); ++i) {
    const AttributeSpec& spec = operation.attributes[i];
    const AttributeValue value = attributes[i];
    if (spec.is_choice() && (value.choice < 0 || value.choice >= std::ssize(spec.choices))) {
      fail(Failure::kInvalidValue, spec.name, " is ", value.choice, ", but must be 0 to ",
           spec.choices.size() - 1);
    }
    if (spec.is_choice() && spec.choices[value.choice].empty())
      fail(Failure::kInvalidValue, spec.name, " is ", value.choice, ", which this operation does not take");
    store.attributes()[i] = value;
  }
  add_array(store, ArgumentStore::kOut, out);
  add_array(store, ArgumentStore::kSecond, {second});

  const Arguments& arguments = store.arguments();
  const ResultSpec result = check_shapes(operation, arguments);
  if (static_cast<int>(context.device.device_type) != 0 &&
      device_from_dlpack({"context"}, context.device) != result.device) {
    fail(Failure::kInvalidValue, "the arrays are on ", result.device, ", but the context is for ",
         device_from_dlpack({"context"}, context.device));
  }
  if (request.run) check_memory(operation, arguments);
  const Program program(operation, arguments,
                        {.batch_invariant = context.batch_invariant != 0,
                         .allow_tf32 = context.allow_tf32 != 0,
                         .num_sms = context.num_sms,
                         .num_threads = context.num_threads});
  if (!request.run) {
    *request.workspace_size = program.workspace_bytes();
    return;
  }
  const size_t available = context.workspace == nullptr ? 0 : context.workspace_size;
  if (available < program.workspace_bytes()) {
    fail(Failure::kInvalidValue, "the workspace has ", available, " bytes, but this call needs ",
         program.workspace_bytes());
  }
  program.launch(context.stream, context.workspace);
}

rl_status report_current_exception(const Operation& operation) noexcept {
  const auto report = [&](rl_status status, const char* text) {
    std::snprintf(error_text, sizeof(error_text), "%.*s: %s", static_cast<int>(operation.name.size()),
                  operation.name.data(), text);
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

const char* last_error() { return error_text; }

}  // namespace ridgeline
