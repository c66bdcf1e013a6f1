// The checks that every call passes before anything is written.
#pragma once

#include "dispatch/schema.h"

namespace ridgeline {

// Checks the dtypes, devices and shapes, also of any results that were given, and returns the results' types.
ResultTypes check_shapes(const Arguments& arguments);

// For an entry that cannot allocate: throws unless the caller gave every result.
void require_results(const Arguments& arguments, const ResultTypes& types);

// Checks the addresses, once all results exist: what is written must be writable, and overlap nothing else.
void check_memory(const Arguments& arguments);

// Calls visit(name, tensor) for each array that the call writes.
template <class Visit>
void for_each_written(const Arguments& arguments, Visit&& visit) {
  const Operation& operation = *arguments.operation;
  for (size_t i = 0; i < operation.results.size(); ++i) {
    if (arguments.results[i] != nullptr) visit(operation.results[i].name, *arguments.results[i]);
  }
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    if (operation.inputs[i].written && arguments.inputs[i] != nullptr)
      visit(operation.inputs[i].name, *arguments.inputs[i]);
  }
}

}  // namespace ridgeline
