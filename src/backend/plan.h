// What a back end decides about a problem before it launches it.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>

#include "backend/options.h"

namespace ridgeline {

inline constexpr size_t kWorkspaceAlignment = 256;

// Planning looks only at whether an address is null, and at its remainder by this.
inline constexpr int kPlannedAlignment = 16;

// For an array that has no memory yet.
inline std::byte* placeholder_address() {
  alignas(kWorkspaceAlignment) static constinit std::byte placeholder{};
  return &placeholder;
}

// A back end's decision about one problem. Only that back end reads the choice.
class Plan {
 public:
  template <class Choice>
  explicit Plan(const Choice& choice, size_t workspace_bytes = 0) : workspace_bytes_(workspace_bytes) {
    static_assert(std::is_trivially_copyable_v<Choice> && sizeof(Choice) <= sizeof(choice_));
    std::memcpy(choice_.data(), &choice, sizeof(Choice));
  }

  template <class Choice>
  Choice choice() const {
    Choice choice;
    std::memcpy(&choice, choice_.data(), sizeof(Choice));
    return choice;
  }
  size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  std::array<std::byte, 160> choice_;
  size_t workspace_bytes_;
};

struct KernelEstimate {
  std::string name;
  double microseconds = 0;  // 0 where the back end has no cost model.
};

}  // namespace ridgeline
