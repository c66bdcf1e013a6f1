// The C ABI: each entry lists its arguments in its schema's order, and one routine does the rest.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "core/error.h"
#include "ops/dlpack.h"
#include "ops/program.h"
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
constexpr size_t kFirstLinearOptionsSize = offsetof(rl_linear_options, swiglu_up_offset) + sizeof(double);

// What to do with a checked call: run it, or only report its workspace.
struct Request {
  const rl_context* context;
  bool run = true;
  size_t* workspace_size = nullptr;
};

void execute(const Operation& operation, const Request& request, const DLTensor* out,
             std::initializer_list<const DLTensor*> inputs,
             std::initializer_list<AttributeValue> attributes) {
  const rl_context context = read_versioned("context", request.context, kFirstContextSize);
  if (out == nullptr) fail(Failure::kInvalidType, "out is missing, but must be an array");
  if (!request.run && request.workspace_size == nullptr) fail(Failure::kInvalidValue, "size is null");

  Arguments arguments;
  std::array<Tensor, kMaxInputs> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs.begin()[i] == nullptr) continue;
    read_dlpack(operation.inputs[i].name, *inputs.begin()[i], tensors[i]);
    arguments.inputs[i] = &tensors[i];
  }
  for (size_t i = 0; i < attributes.size(); ++i) {
    const AttributeSpec& spec = operation.attributes[i];
    const AttributeValue value = attributes.begin()[i];
    if (spec.is_choice() && (value.choice < 0 || value.choice >= std::ssize(spec.choices))) {
      fail(Failure::kInvalidValue, spec.name, " is ", value.choice, ", but must be 0 to ",
           spec.choices.size() - 1);
    }
    arguments.attributes[i] = value;
  }
  Tensor result;
  read_dlpack("out", *out, result);
  arguments.out = &result;

  check_shapes(operation, arguments);
  if (static_cast<int>(context.device.device_type) != 0 &&
      device_from_dlpack("context", context.device) != result.device) {
    fail(Failure::kInvalidValue, "the arrays are on ", result.device, ", but the context is for ",
         device_from_dlpack("context", context.device));
  }
  if (request.run) check_memory(operation, arguments);
  const Program program = make_program(operation, arguments,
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
    execute(kLinear, request, out, {x, weight, options.bias, options.residual},
            {{.choice = options.activation},
             {.number = options.swiglu_alpha},
             {.number = options.swiglu_limit},
             {.number = options.swiglu_up_offset},
             {.choice = options.gate_layout}});
  });
}

rl_status call_matmul(const Request& request, const DLTensor* out, const DLTensor* a, const DLTensor* b) {
  return guarded(kMatmul, [&] { execute(kMatmul, request, out, {a, b}, {}); });
}

rl_status call_addmm(const Request& request, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                     const DLTensor* b, double alpha, double beta) {
  return guarded(
      kAddmm, [&] { execute(kAddmm, request, out, {a, b, c}, {{}, {.number = alpha}, {.number = beta}}); });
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

rl_status rl_matmul(const rl_context* context, const DLTensor* out, const DLTensor* a, const DLTensor* b) {
  return call_matmul({context}, out, a, b);
}

rl_status rl_matmul_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* a,
                                   const DLTensor* b, size_t* size) {
  return call_matmul({context, false, size}, out, a, b);
}

rl_status rl_addmm(const rl_context* context, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                   const DLTensor* b, double alpha, double beta) {
  return call_addmm({context}, out, c, a, b, alpha, beta);
}

rl_status rl_addmm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* c,
                                  const DLTensor* a, const DLTensor* b, double alpha, double beta,
                                  size_t* size) {
  return call_addmm({context, false, size}, out, c, a, b, alpha, beta);
}

rl_status rl_fill(const rl_context* context, const DLTensor* out, double value) {
  return guarded(kFill, [&] { execute(kFill, {context}, out, {}, {{.number = value}}); });
}
