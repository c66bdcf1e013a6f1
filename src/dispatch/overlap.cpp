#include "dispatch/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

#include "core/arithmetic.h"

namespace ridgeline {
namespace {

// A term of a byte offset: a stride of `step` bytes, times an index from 0 to `most`.
struct Term {
  int64_t step;
  int64_t most;
};

// Decides whether the terms can add up to a target offset. The search starts at the largest step, where the
// limited range of the smaller steps leaves few indices to try.
class StepSum {
 public:
  void add(Term term) {
    if (term.step == 0 || term.most == 0) return;
    auto* same = std::ranges::find(terms_, term.step, &Term::step);
    if (same == terms_.end()) {
      terms_.push_back(term);
    } else {
      same->most += term.most;
    }
  }

  bool reaches(int64_t target) {
    std::ranges::sort(terms_, std::greater(), &Term::step);
    return search(0, target);
  }

 private:
  bool search(int first, int64_t target) {  // NOLINT(misc-no-recursion): as deep as the ranks.
    if (first == terms_.size()) return target == 0;
    int64_t rest = 0;
    int64_t divisor = terms_[first].step;
    for (int i = first + 1; i < terms_.size(); ++i) {
      rest += terms_[i].step * terms_[i].most;
      divisor = std::gcd(divisor, terms_[i].step);
    }
    if (target < 0 || target % divisor != 0) return false;
    const auto [step, most] = terms_[first];
    const int64_t last = std::min(most, target / step);
    for (int64_t count = ceil_div(std::max<int64_t>(target - rest, 0), step); count <= last; ++count) {
      if (--budget_ < 0 || search(first + 1, target - count * step)) return true;
    }
    return false;
  }

  SmallVector<Term, 2 * kMaxRank + 1> terms_;
  int budget_ = 1 << 20;
};

Term term_of(const Tensor& tensor, int axis) {
  return {std::abs(tensor.strides[axis]) * size_of(tensor.dtype), tensor.shape[axis] - 1};
}

}  // namespace

Span span_of(const Tensor& tensor) {
  int64_t below = 0;
  int64_t above = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 0) return {};
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    below += std::min<int64_t>(reach, 0);
    above += std::max<int64_t>(reach, 0);
  }
  const auto start = reinterpret_cast<intptr_t>(tensor.data);
  return {start + below * size_of(tensor.dtype), start + (above + 1) * size_of(tensor.dtype)};
}

bool overlap(const Tensor& first, const Tensor& second) {
  const Span first_span = span_of(first);
  const Span second_span = span_of(second);
  if (!first_span.meets(second_span)) return false;

  // The arrays share a byte if an offset up from the first's lowest byte and an offset down from the second's
  // highest byte add up to the distance between those two bytes.
  StepSum sum;
  for (int axis = 0; axis < first.rank(); ++axis) sum.add(term_of(first, axis));
  for (int axis = 0; axis < second.rank(); ++axis) sum.add(term_of(second, axis));
  sum.add({1, size_of(first.dtype) + size_of(second.dtype) - 2});
  return sum.reaches(second_span.end - 1 - first_span.begin);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.empty()) return false;
  if (tensor.rank() == 2 && tensor.strides[1] == 1 && tensor.strides[0] >= tensor.shape[1]) return false;
  SmallVector<Term, kMaxRank> terms;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1) terms.push_back(term_of(tensor, axis));
  }
  std::ranges::sort(terms, {}, &Term::step);

  // Two elements coincide if some steps along one axis equal some steps, in either direction, along axes with
  // smaller strides.
  int64_t finer_reach = 0;
  for (int i = 0; i < terms.size(); ++i) {
    const auto [step, most] = terms[i];
    if (step == 0) return true;
    if (step <= finer_reach) {
      StepSum sum;
      sum.add({step, most - 1});
      for (int finer = 0; finer < i; ++finer) sum.add({terms[finer].step, 2 * terms[finer].most});
      if (sum.reaches(finer_reach - step)) return true;
    }
    finer_reach += step * most;
  }
  return false;
}

bool same_elements(const Tensor& first, const Tensor& second) {
  if (first.data != second.data || first.dtype != second.dtype) return false;
  for (int axis = 0; axis < std::max(first.rank(), second.rank()); ++axis) {
    if (first.size_from_end(axis) != second.size_from_end(axis)) return false;
    if (first.stride_from_end(axis) != second.stride_from_end(axis)) return false;
  }
  return true;
}

}  // namespace ridgeline
