#include "dispatch/schema.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.h"

namespace ridgeline {
namespace {

std::vector<const Operation*>& registry() {
  static std::vector<const Operation*> operations;
  return operations;
}

auto place_of(std::string_view name) {
  return std::ranges::lower_bound(registry(), name, {}, &Operation::name);
}

}  // namespace

int AttributeSpec::index_of(std::string_view chosen) const {
  const auto found = std::ranges::find(choices, chosen);
  if (found != choices.end() && !chosen.empty()) return static_cast<int>(found - choices.begin());
  std::string list;
  for (const std::string_view known : choices) {
    if (!known.empty()) list += concatenate(list.empty() ? "'" : ", '", known, "'");
  }
  fail(Failure::kInvalidValue, name, " is '", chosen, "', but must be one of ", list);
}

void AttributeSpec::append(Integers& list, int64_t value) const {
  if (list.size() == kMaxListLength)
    fail(Failure::kInvalidValue, name, " is too long: it may have at most ", kMaxListLength, " numbers");
  list.push_back(value);
}

Registered::Registered(const Operation& operation) noexcept : operation_(operation) {
  registry().insert(place_of(operation.name), &operation_);
}

std::span<const Operation* const> all_operations() { return registry(); }

const Operation& operation_named(std::string_view name) {
  const auto found = place_of(name);
  if (found == registry().end() || (*found)->name != name)
    fail(Failure::kInvalidValue, "there is no operation ", name);
  return **found;
}

}  // namespace ridgeline
