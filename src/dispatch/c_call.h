// The body of every entry of the C ABI. cmake/GenerateCEntries.cmake writes the entries themselves, from
// their declarations in ridgeline.h. Each entry only lists its parameters.
#pragma once

#include <optional>

#include "dispatch/c_fields.h"
#include "dispatch/schema.h"

namespace ridgeline {

// Runs the call. With `workspace_size`, it only reports the workspace there.
void execute(const Operation& operation, const rl_context* context, CFields& fields,
             std::optional<size_t*> workspace_size);

// Keeps the text of the exception being handled for rl_last_error.
rl_status report_current_exception(std::string_view operation) noexcept;

// Null options mean the defaults, which are zero. Any other struct must be given.
template <class Struct>
Struct read_struct(std::string_view name, const Struct* given) {
  if (given == nullptr && name != "options") fail(Failure::kInvalidType, name, " is missing");
  if (given == nullptr) return {};
  check_struct_size(name, *given);
  return *given;
}

template <class AddFields>
rl_status call_from_c(std::string_view name, const rl_context* context, std::optional<size_t*> workspace_size,
                      AddFields&& add_fields) noexcept {
  try {
    CFields fields;
    add_fields(fields);
    execute(operation_named(name), context, fields, workspace_size);
    return RL_OK;
  } catch (const std::exception&) {
    return report_current_exception(name);
  }
}

}  // namespace ridgeline
