// What an error calls an array, "weight" or "weight.scales", and which types it may have.
#pragma once

#include <cstdint>
#include <ostream>
#include <string_view>

namespace ridgeline {

enum class ArrayKind : uint8_t {
  kPlain,
  kOperand,           // Plain or quantised.
  kOperandOrBareFp8,  // As kOperand, or FP8 values with no scales.
  kIndices,
  kMask,     // Plain or bool.
  kReal,     // Plain or float64.
  kKey,      // uint32, or the same bits as int32.
  kCounter,  // Indices or uint32.
  kUnsigned,
  kBool,
  kAny,  // Any dtype, but not quantised.
};

struct ArrayName {
  std::string_view argument;
  std::string_view part = {};
  ArrayKind kind = ArrayKind::kPlain;
};

inline std::ostream& operator<<(std::ostream& text, const ArrayName& name) {
  return text << name.argument << (name.part.empty() ? "" : ".") << name.part;
}

}  // namespace ridgeline
