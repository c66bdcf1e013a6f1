// Lets a caller stop a long call to the CPU back end, as Python does on Ctrl-C.
#pragma once

#include <chrono>
#include <optional>
#include <utility>

namespace ridgeline {

// While an InterruptScope lives, its thread calls `check` between tasks, about ten times a second. To stop
// the call, `check` throws. The results are then partly written.
class InterruptScope {
 public:
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  // Calls the `check` of this thread's innermost scope, if there is one and it is due.
  static void poll() {
    constexpr std::chrono::milliseconds kInterval{100};
    InterruptScope* scope = innermost_;
    if (scope == nullptr) return;
    const auto now = std::chrono::steady_clock::now();
    if (!scope->due_) scope->due_ = now + kInterval;
    if (now < *scope->due_) return;
    scope->due_ = now + kInterval;
    scope->check();
  }

 protected:
  InterruptScope() : outer_(std::exchange(innermost_, this)) {}
  ~InterruptScope() { innermost_ = outer_; }

 private:
  virtual void check() = 0;

  static inline thread_local InterruptScope* innermost_ = nullptr;
  InterruptScope* outer_;
  // Unset until the first poll, so that a call to a GPU never reads the clock.
  std::optional<std::chrono::steady_clock::time_point> due_;
};

}  // namespace ridgeline
