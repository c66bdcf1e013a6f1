// The thread pool behind parallel_for.
#include "backend/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "core/interrupt.h"

namespace ridgeline::cpu {
namespace {

// The CPUs that a thread may run on.
class Affinity {
 public:
  // Returns the calling thread's affinity, which is empty if the system does not report one.
  static Affinity current() {
    Affinity affinity;
#ifdef __linux__
    sched_getaffinity(0, sizeof(affinity.cpus_), &affinity.cpus_);
#endif
    return affinity;
  }

#ifdef __linux__
  int count() const { return CPU_COUNT(&cpus_); }

  // Must be called by the thread whose affinity this is.
  void change_to(const Affinity& wanted) {
    if (CPU_EQUAL(&cpus_, &wanted.cpus_)) return;
    cpus_ = wanted.cpus_;
    sched_setaffinity(0, sizeof(cpus_), &cpus_);
  }

 private:
  cpu_set_t cpus_{};
#else
  int count() const { return 0; }
  void change_to(const Affinity& /*wanted*/) {}
#endif
};

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  void work() noexcept {
    try {
      for (int64_t index = next_++; index < count_; index = next_++) {
        task_(index);
        InterruptScope::poll();
      }
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

// Spins until the condition holds, or for a moment. A thread that sleeps instead may take far longer to wake,
// and may then share the waker's CPU. The spin yields its CPU to any other thread.
template <class Condition>
void watch_briefly(Condition condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
  while (!condition() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// Idle workers soon sleep, so they take no time from a framework's own pool. A worker adopts the caller's
// affinity, whichever thread started it.
class Pool {
 public:
  void run(Job& job, int helpers) {
    // A signal handler may re-enter from the thread that has the pool, so `taken_` is a flag and not a mutex.
    if (taken_.exchange(true)) return job.work();
    grow_to(helpers);
    {
      const std::scoped_lock lock(mutex_);
      job_ = &job;
      affinity_ = Affinity::current();
      openings_ = helpers;
    }
    for (int i = 0; i < helpers; ++i) opened_.notify_one();
    job.work();

    std::unique_lock lock(mutex_);
    openings_ = 0;
    wait(finished_, lock, [&] { return working_ == 0; });
    taken_ = false;
  }

 private:
  template <class Condition>
  static void wait(std::condition_variable& signal, std::unique_lock<std::mutex>& lock, Condition condition) {
    lock.unlock();
    watch_briefly(condition);
    lock.lock();
    signal.wait(lock, condition);
  }

  void grow_to(int helpers) {
    try {
      for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads give the same result.
    }
  }

  [[noreturn]] void serve() {
    Affinity own = Affinity::current();
    std::unique_lock lock(mutex_);
    while (true) {
      wait(opened_, lock, [&] { return openings_ > 0; });
      --openings_;
      ++working_;
      Job* job = job_;
      lock.unlock();
      own.change_to(affinity_);
      job->work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::atomic<bool> taken_ = false;
  int workers_ = 0;
  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  Affinity affinity_;
  // These two are changed only under the mutex.
  std::atomic<int> openings_ = 0;
  std::atomic<int> working_ = 0;
};

// The pool is never destroyed, since its workers outlive main. A forked child has no workers, so it gets a
// new pool.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int available_threads() {
  if (const int allowed = Affinity::current().count(); allowed > 0) return allowed;
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  Job job(count, task);
  if (const auto helpers = static_cast<int>(std::min<int64_t>(count, threads)) - 1; helpers > 0) {
    pool().run(job, helpers);
  } else {
    job.work();
  }
  job.rethrow_failure();
}

}  // namespace ridgeline::cpu
