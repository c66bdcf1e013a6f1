#include "cpu/interrupt.h"

#include <utility>

namespace ridgeline::cpu {
namespace {

constexpr std::chrono::milliseconds kInterval{100};

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope() : outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

void InterruptScope::poll() {
  InterruptScope* scope = innermost;
  if (scope == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (!scope->due_) scope->due_ = now + kInterval;
  if (now < *scope->due_) return;
  scope->due_ = now + kInterval;
  scope->check();
}

}  // namespace ridgeline::cpu
