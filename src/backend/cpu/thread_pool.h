// The CPU back end's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace ridgeline::cpu {

// The number of CPUs that this thread may run on.
int available_threads();

// Runs task(0) to task(count - 1), in any order, on up to `threads` threads, the caller's among them, and
// rethrows the first exception. If another caller has the pool, this one works alone.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace ridgeline::cpu
