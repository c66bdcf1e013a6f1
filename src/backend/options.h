// Per-call options that every operation takes.
#pragma once

#include <string_view>

namespace ridgeline {

struct Options {
  bool batch_invariant = false;
  bool allow_tf32 = false;
  int num_sms = 0;      // 0: all of them.
  int num_threads = 0;  // 0: one for each CPU that the process may run on.
  // For tests and tuning: the name of the kernel to run, as Backend::kernels lists it. Empty: the best one.
  std::string_view kernel;
};

}  // namespace ridgeline
