// The one exception that the library throws. The C ABI and the bindings translate it.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace ridgeline {

enum class Failure : uint8_t { kInvalidValue, kInvalidType, kUnsupportedDevice, kDevice };

class Exception : public std::runtime_error {
 public:
  Exception(Failure failure, const std::string& message) : std::runtime_error(message), failure_(failure) {}
  Failure failure() const { return failure_; }

 private:
  Failure failure_;
};

template <class... Parts>
[[gnu::cold]] std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The caller at the boundary puts the operation's name in front of the message.
template <class... Parts>
[[noreturn, gnu::cold]] void fail(Failure failure, const Parts&... parts) {
  throw Exception(failure, concatenate(parts...));
}

}  // namespace ridgeline
