// A thread's asynchronous work, in the groups that it commits and waits for.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "emulator/machine.h"

namespace ridgeline::emulator {

class Pending {
 public:
  void add(std::function<void()> work) { work_.push_back(std::move(work)); }
  void commit() { group_ends_.push_back(added()); }
  bool empty() const { return work_.empty(); }
  size_t added() const { return finished_ + work_.size(); }

  void finish_first(size_t count) {
    for (; finished_ < count; ++finished_, work_.pop_front()) work_.front()();
  }
  void finish_all_but(size_t groups) {
    for (; group_ends_.size() > groups; group_ends_.pop_front()) finish_first(group_ends_.front());
  }

 private:
  std::deque<std::function<void()>> work_;
  std::deque<size_t> group_ends_;
  size_t finished_ = 0;
};

class PendingByThread {
 public:
  // Returns the calling thread's pending work. `check` is given what is left of it when the thread exits.
  std::shared_ptr<Pending> own(void (*check)(Pending&) = nullptr) {
    const auto index = static_cast<size_t>(place().in_cluster);
    if (index >= threads_.size()) threads_.resize(index + 1);
    if (auto pending = threads_[index].lock()) return pending;
    auto pending = std::make_shared<Pending>();
    threads_[index] = pending;
    // The exit action owns the work, so it is destroyed with the cluster, even after an error.
    at_exit([pending, check] {
      if (check != nullptr) check(*pending);
    });
    return pending;
  }

 private:
  std::vector<std::weak_ptr<Pending>> threads_;
};

}  // namespace ridgeline::emulator
