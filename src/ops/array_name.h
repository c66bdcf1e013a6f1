// What an error calls an array: "weight", or "weight.scales".
#pragma once

#include <ostream>
#include <string_view>

namespace ridgeline {

struct ArrayName {
  std::string_view argument;
  std::string_view part = {};
  bool holds_indices = false;
  bool is_mask = false;
};

inline std::ostream& operator<<(std::ostream& text, const ArrayName& name) {
  return text << name.argument << (name.part.empty() ? "" : ".") << name.part;
}

}  // namespace ridgeline
