// The CPU kernels that sample random numbers, into an array or into their sum.
#include <algorithm>
#include <mutex>

#include "backend/cpu/microkernel.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "core/error.h"
#include "problem/random/fixed_sum.h"
#include "problem/random/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int kGroupSize = 128;
constexpr int64_t kElementsPerTask = 1 << 16;

using Group = Samples<kGroupSize>;

// A stream whose key and start are read once, up front, since the result may overwrite them.
class OpenStream {
 public:
  OpenStream(const Stream& stream, int64_t extent, const Microkernel& kernel)
      : stream_(stream), kernel_(kernel), key_(stream.current_key()), start_(stream.current_start()) {
    const auto start = static_cast<int64_t>(start_);
    if (start < 0) fail(Failure::kInvalidValue, "start is ", start, ", but must not be negative");
    if (stream.total > 0 && start > stream.total - extent)
      fail(Failure::kInvalidValue, "start is ", start, ", so the slice ends past total, ", stream.total);
  }

  // Calls use(group, begin, end) for the `count` elements from `index`. `begin` and `end` are positions
  // within the group.
  template <class Use>
  void for_each_group(int64_t index, int64_t count, const Use& use) const {
    vectorised(kernel_, [&] {
      const uint64_t end = start_ + index + count;
      for (uint64_t next = start_ + index; next < end; next += kGroupSize - next % kGroupSize) {
        const uint64_t first = next - next % kGroupSize;
        use(Group(stream_.recipe, stream_, key_, first), static_cast<int>(next - first),
            static_cast<int>(std::min<uint64_t>(kGroupSize, end - first)));
      }
    });
  }

 private:
  const Stream& stream_;
  const Microkernel& kernel_;
  WordPair key_;
  uint64_t start_;
};

template <int kBytes>
void store(const Group& group, int begin, int end, std::byte* address, int64_t step) {
  if (step == kBytes) {
    for (int i = begin; i < end; ++i) group.store(i, kBytes, address + (i - begin) * kBytes);
  } else {
    for (int i = begin; i < end; ++i) group.store(i, kBytes, address + (i - begin) * step);
  }
}

void sample_elements(const RandomProblem& problem, const OpenStream& stream, int64_t from, int64_t to) {
  const int bytes = problem.stream.recipe.bytes();
  while (from < to) {
    const BatchIndex row = problem.rows.at(from / problem.length);
    const int64_t position = from % problem.length;
    const int64_t count = std::min(to - from, problem.length - position);
    std::byte* address = problem.row_address(row) + position * problem.step;
    stream.for_each_group(problem.first_index(row) + position, count,
                          [&](const Group& group, int begin, int end) {
                            if (bytes == 1) store<1>(group, begin, end, address, problem.step);
                            if (bytes == 2) store<2>(group, begin, end, address, problem.step);
                            if (bytes == 4) store<4>(group, begin, end, address, problem.step);
                            if (bytes == 8) store<8>(group, begin, end, address, problem.step);
                            address += (end - begin) * problem.step;
                          });
    from += count;
  }
}

void sample(const RandomProblem& problem, const Context& context) {
  const int64_t last_row = problem.first_index({problem.rows.outer - 1, problem.rows.inner - 1});
  const OpenStream stream(problem.stream, last_row + problem.length, context.kernel);
  const int64_t total = problem.rows.outer * problem.rows.inner * problem.length;
  parallel_for(ceil_div(total, kElementsPerTask), context.threads, [&](int64_t task) {
    sample_elements(problem, stream, task * kElementsPerTask, std::min(total, (task + 1) * kElementsPerTask));
  });
}

void random_sum(const RandomSumProblem& problem, const Context& context) {
  const OpenStream stream(problem.stream, problem.length, context.kernel);
  const Dtype dtype = problem.stream.recipe.stored;
  FixedSum whole{};
  std::mutex mutex;
  parallel_for(ceil_div(problem.length, kElementsPerTask), context.threads, [&](int64_t task) {
    const int64_t first = task * kElementsPerTask;
    FixedSum part{};
    stream.for_each_group(
        first, std::min(kElementsPerTask, problem.length - first),
        [&](const Group& group, int begin, int end) { part.add(group, dtype, begin, end); });
    const std::scoped_lock lock(mutex);
    whole += part;
  });
  whole.store(problem.out, dtype);
}

const Registration<RandomProblem> kRandom({sample});
const Registration<RandomSumProblem> kRandomSum({random_sum});

}  // namespace
}  // namespace ridgeline::cpu
