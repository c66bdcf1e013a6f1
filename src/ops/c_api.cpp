// The C ABI: each entry lists its arguments in its schema's order, and one routine does the rest.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "core/error.h"
#include "ops/argument_store.h"
#include "ops/check.h"
#include "ops/dlpack.h"
#include "ops/quantize.h"
#include "ridgeline/ridgeline.h"

namespace ridgeline {
namespace {

// Fixed, so that reporting a failure cannot itself fail.
thread_local char last_error[1024];

// A caller built against a later header may pass a longer struct, as long as it leaves the new fields at
// zero. One built against an earlier header passes a shorter one, whose missing fields are zero.
template <class Struct>
Struct read_versioned(std::string_view name, const Struct* source, size_t first_size) {
  Struct copy{};
  if (source == nullptr) return copy;
  const size_t size = source->struct_size;
  if (size < first_size) {
    fail(Failure::kInvalidValue, name, ".struct_size is ", size, ", but must be the size of its struct");
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(source);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(Failure::kInvalidValue, name, " sets fields that ridgeline " RIDGELINE_VERSION " does not have");
  }
  std::memcpy(&copy, source, known);
  return copy;
}

constexpr size_t kFirstContextSize = offsetof(rl_context, num_threads) + sizeof(int32_t);
constexpr size_t kFirstLinearOptionsSize = offsetof(rl_linear_options, constant_weight) + sizeof(int64_t);
constexpr size_t kFirstMatmulOptionsSize = offsetof(rl_matmul_options, constant_b) + sizeof(int64_t);
constexpr size_t kFirstQuantizationSize = offsetof(rl_quantization, power_of_two) + sizeof(int32_t);

struct Given {
  const DLTensor* array;
  const rl_quantization* quantization = nullptr;
  bool constant = false;
};

rl_quantization read_quantization(const rl_quantization* given) {
  const rl_quantization quantization = read_versioned("quantization", given, kFirstQuantizationSize);
  if (given != nullptr && (quantization.format < 1 || quantization.format > std::ssize(kFormats)))
    fail(Failure::kInvalidValue, "quantization.format is ", quantization.format, ", but must be 1 to ",
         kFormats.size());
  return quantization;
}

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

// What to do with a checked call: run it, or only report its workspace.
struct Request {
  const rl_context* context;
  bool run = true;
  size_t* workspace_size = nullptr;
};

void execute(const Operation& operation, const Request& request, const Given& out,
             std::initializer_list<Given> inputs, std::initializer_list<AttributeValue> attributes) {
  const rl_context context = read_versioned("context", request.context, kFirstContextSize);
  if (out.array == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  if (!request.run && request.workspace_size == nullptr) fail(Failure::kInvalidValue, "size is null");

  ArgumentStore store(operation);
  for (size_t i = 0; i < inputs.size(); ++i) {
    add_array(store, i, inputs.begin()[i]);
    if (inputs.begin()[i].constant) store.declare_constant(i);
  }
  for (size_t i = 0; i < attributes.size(); ++i) {
    const AttributeSpec& spec = operation.attributes[i];
    const AttributeValue value = attributes.begin()[i];
    if (spec.is_choice() && (value.choice < 0 || value.choice >= std::ssize(spec.choices))) {
      fail(Failure::kInvalidValue, spec.name, " is ", value.choice, ", but must be 0 to ",
           spec.choices.size() - 1);
    }
    store.attributes()[i] = value;
  }
  add_array(store, ArgumentStore::kOut, out);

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

rl_status status_of(Failure failure) {
  switch (failure) {
    case Failure::kInvalidValue: return RL_INVALID_VALUE;
    case Failure::kInvalidType: return RL_INVALID_TYPE;
    case Failure::kUnsupportedDevice: return RL_UNSUPPORTED_DEVICE;
    case Failure::kDevice: return RL_DEVICE_ERROR;
  }
  return RL_INTERNAL_ERROR;
}

template <class Body>
rl_status guarded(const Operation& operation, Body&& body) noexcept {
  const auto report = [&](rl_status status, const char* text) {
    std::snprintf(last_error, sizeof(last_error), "%.*s: %s", static_cast<int>(operation.name.size()),
                  operation.name.data(), text);
    return status;
  };
  try {
    body();
    return RL_OK;
  } catch (const Exception& error) {
    return report(status_of(error.failure()), error.what());
  } catch (const std::bad_alloc&) {
    return report(RL_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(RL_INTERNAL_ERROR, error.what());
  }
}

rl_status call_linear(const Request& request, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                      const rl_linear_options* given) {
  return guarded(kLinear, [&] {
    const rl_linear_options options = read_versioned("options", given, kFirstLinearOptionsSize);
    execute(kLinear, request, {out, options.out_quantization},
            {{x, options.x_quantization},
             {weight, options.weight_quantization, options.constant_weight != 0},
             {options.bias},
             {options.residual}},
            {{.choice = options.activation},
             {.number = options.swiglu_alpha},
             {.number = options.swiglu_limit},
             {.number = options.swiglu_up_offset},
             {.choice = options.gate_layout},
             {},
             {.choice = static_cast<int>(std::clamp<int64_t>(options.quantize_input, -1, INT32_MAX))},
             {.choice = read_quantization(options.out_quantization).format}});
  });
}

rl_status call_matmul(const Request& request, const DLTensor* out, const DLTensor* a, const DLTensor* b,
                      const rl_matmul_options* given) {
  return guarded(kMatmul, [&] {
    const rl_matmul_options options = read_versioned("options", given, kFirstMatmulOptionsSize);
    execute(kMatmul, request, {out},
            {{a, options.a_quantization}, {b, options.b_quantization, options.constant_b != 0}}, {});
  });
}

rl_status call_addmm(const Request& request, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                     const DLTensor* b, double alpha, double beta, const rl_matmul_options* given) {
  return guarded(kAddmm, [&] {
    const rl_matmul_options options = read_versioned("options", given, kFirstMatmulOptionsSize);
    execute(kAddmm, request, {out},
            {{a, options.a_quantization}, {b, options.b_quantization, options.constant_b != 0}, {c}},
            {{}, {}, {.number = alpha}, {.number = beta}});
  });
}

ScaleFormat scale_format_of(const rl_quantization& quantization) {
  if (quantization.scales == nullptr) return ScaleFormat::kAuto;
  switch (quantization.scales->dtype.code) {
    case kDLUInt:
    case kDLFloat8_e8m0fnu: return ScaleFormat::kUe8m0;
    case kDLInt: return ScaleFormat::kUe8m0Packed;
    case kDLFloat8_e4m3fn: return ScaleFormat::kE4m3;
    default: return quantization.power_of_two != 0 ? ScaleFormat::kUe8m0Float32 : ScaleFormat::kFloat32;
  }
}

rl_status call_quantize(const Request& request, const DLTensor* out, const rl_quantization* given,
                        const DLTensor* x) {
  return guarded(kQuantize, [&] {
    if (given == nullptr) fail(Failure::kInvalidType, "quantization is missing");
    const rl_quantization quantization = read_quantization(given);
    execute(kQuantize, request, {out, given}, {{x}},
            {{.choice = quantization.format - 1},
             {.number = static_cast<double>(quantization.block_rows)},
             {.number = static_cast<double>(quantization.block_columns)},
             {.choice = static_cast<int>(scale_format_of(quantization))}});
  });
}

}  // namespace
}  // namespace ridgeline

using namespace ridgeline;

const char* rl_version() { return RIDGELINE_VERSION; }

const char* rl_last_error() { return last_error; }

rl_status rl_linear(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                    const rl_linear_options* options) {
  return call_linear({context}, out, x, weight, options);
}

rl_status rl_linear_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                   const DLTensor* weight, const rl_linear_options* options, size_t* size) {
  return call_linear({context, false, size}, out, x, weight, options);
}

rl_status rl_matmul(const rl_context* context, const DLTensor* out, const DLTensor* a, const DLTensor* b,
                    const rl_matmul_options* options) {
  return call_matmul({context}, out, a, b, options);
}

rl_status rl_matmul_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* a,
                                   const DLTensor* b, const rl_matmul_options* options, size_t* size) {
  return call_matmul({context, false, size}, out, a, b, options);
}

rl_status rl_addmm(const rl_context* context, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                   const DLTensor* b, double alpha, double beta, const rl_matmul_options* options) {
  return call_addmm({context}, out, c, a, b, alpha, beta, options);
}

rl_status rl_addmm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* c,
                                  const DLTensor* a, const DLTensor* b, double alpha, double beta,
                                  const rl_matmul_options* options, size_t* size) {
  return call_addmm({context, false, size}, out, c, a, b, alpha, beta, options);
}

rl_status rl_quantize(const rl_context* context, const DLTensor* out, const rl_quantization* quantization,
                      const DLTensor* x) {
  return call_quantize({context}, out, quantization, x);
}

rl_status rl_quantize_workspace_size(const rl_context* context, const DLTensor* out,
                                     const rl_quantization* quantization, const DLTensor* x, size_t* size) {
  return call_quantize({context, false, size}, out, quantization, x);
}

rl_status rl_dequantize(const rl_context* context, const DLTensor* out, const DLTensor* data,
                        const rl_quantization* quantization) {
  return guarded(kDequantize, [&] { execute(kDequantize, {context}, {out}, {{data, quantization}}, {}); });
}

rl_status rl_fill(const rl_context* context, const DLTensor* out, double value) {
  return guarded(kFill, [&] { execute(kFill, {context}, {out}, {}, {{.number = value}}); });
}
