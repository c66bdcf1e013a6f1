// What every entry of the C ABI does: read its structs and arrays, check and run, and report a failure.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "core/error.h"
#include "dispatch/schema.h"
#include "ridgeline/ridgeline.h"

namespace ridgeline {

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

rl_quantization read_quantization(const rl_quantization* given);

struct Given {
  const DLTensor* array;
  const rl_quantization* quantization = nullptr;
  bool constant = false;
};

// What to do with a checked call: run it, or only report its workspace.
struct Request {
  const rl_context* context;
  bool run = true;
  size_t* workspace_size = nullptr;
};

// The inputs and attributes are in the schema's order.
void execute(const Operation& operation, const Request& request, const Given& out,
             std::initializer_list<Given> inputs, const Attributes& attributes,
             const DLTensor* second = nullptr);

// Keeps the text of the exception being handled for last_error.
rl_status report_current_exception(const Operation& operation) noexcept;
const char* last_error();

template <class Body>
rl_status guarded(const Operation& operation, Body&& body) noexcept {
  try {
    body();
    return RL_OK;
  } catch (const std::exception&) {
    return report_current_exception(operation);
  }
}

}  // namespace ridgeline
