// Lets a caller stop a long call to the CPU back end, as Python does on Ctrl-C.
#pragma once

#include <chrono>
#include <optional>

namespace ridgeline::cpu {

// While one lives, its thread calls `check` between tasks, about ten times a second. To stop the call,
// `check` throws. The results are then partly written.
class InterruptScope {
 public:
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  // Calls the `check` of this thread's innermost scope, if there is one and it is due.
  static void poll();

 protected:
  InterruptScope();
  ~InterruptScope();

 private:
  virtual void check() = 0;

  InterruptScope* outer_;
  std::optional<std::chrono::steady_clock::time_point> due_;  // A call to a GPU never reads the clock.
};

}  // namespace ridgeline::cpu
