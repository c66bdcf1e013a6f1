#include "dispatch/cached_program.h"

#include "problem/problem.h"

namespace ridgeline {
namespace {

int64_t number_of(const std::byte* address) { return reinterpret_cast<intptr_t>(address); }

Span moved(Span span, int64_t distance) { return {span.begin + distance, span.end + distance}; }

}  // namespace

CachedProgram::CachedProgram(const Program& program, void* workspace)
    : backend_(program.backend_),
      device_(program.device_.index),
      workspace_bytes_(program.workspace_bytes()),
      temporary_bytes_(program.temporary_bytes_),
      steps_(temporary_bytes_ == 0 ? program.steps_ : program.placed_in(workspace).steps_) {
  arrays_.reserve(kMaxArrays + 1);
  const Arguments& arguments = program.arguments_;
  const std::span specs = arguments.operation->inputs;
  for (size_t i = 0; i < specs.size(); ++i) add_arrays(arguments.inputs[i], specs[i].written);
  for (const Tensor* result : arguments.results) add_arrays(result, true);
  relate_arrays();
  const int64_t temporaries = number_of(aligned_workspace(workspace));
  arrays_.push_back({temporaries, {temporaries, temporaries + static_cast<int64_t>(temporary_bytes_)}, true});
  find_owners();
}

void CachedProgram::add_arrays(const Tensor* tensor, bool written) {
  if (tensor == nullptr) return;
  for_each_part({}, *tensor, [&](const ArrayName& /*name*/, const Tensor& part) {
    // An empty array's address could be mistaken for an address inside a neighbouring array.
    usable_ = usable_ && !part.empty();
    arrays_.push_back({number_of(part.data), span_of(part), written});
  });
}

void CachedProgram::relate_arrays() {
  for (int second = 1; second < std::ssize(arrays_); ++second) {
    for (int first = 0; first < second; ++first) {
      if (arrays_[first].span.meets(arrays_[second].span)) {
        together_.push_back({first, second});
      } else if (arrays_[first].written || arrays_[second].written) {
        apart_.push_back({first, second});
      }
    }
  }
}

// If several arrays' spans hold an address, any of them can own it, since those arrays must move together.
void CachedProgram::find_owners() {
  for (Program::Step& step : steps_) {
    for_each_address(step.problem, [&](const std::byte* address) {
      if (address == nullptr) return;
      const Span byte{number_of(address), number_of(address) + 1};
      const auto owner =
          std::ranges::find_if(arrays_, [&](const Array& array) { return array.span.meets(byte); });
      usable_ = usable_ && owner != arrays_.end();
      owners_.push_back(static_cast<int>(owner - arrays_.begin()));
    });
  }
}

int64_t CachedProgram::distance_moved(const Addresses& addresses, int array) const {
  return number_of(addresses[array]) - arrays_[array].address;
}

bool CachedProgram::suits(const Addresses& addresses) const {
  if (!usable_ || addresses.size() + 1 != std::ssize(arrays_)) return false;
  for (int array = 0; array < addresses.size(); ++array) {
    if (addresses[array] == nullptr || distance_moved(addresses, array) % kPlannedAlignment != 0)
      return false;
  }
  const auto gained = [&](Pair pair) {
    return distance_moved(addresses, pair.first) - distance_moved(addresses, pair.second);
  };
  return std::ranges::all_of(together_, [&](Pair pair) { return gained(pair) == 0; }) &&
         std::ranges::none_of(apart_, [&](Pair pair) {
           return moved(arrays_[pair.first].span, gained(pair)).meets(arrays_[pair.second].span);
         });
}

void CachedProgram::launch(const Addresses& addresses, void* stream, void* workspace) const {
  std::byte* temporaries = aligned_workspace(workspace);
  auto owner = owners_.begin();
  for (const Program::Step& step : steps_) {
    Problem problem = step.problem;
    for_each_address(problem, [&](std::byte*& address) {
      if (address == nullptr) return;
      const int array = *owner++;
      std::byte* start = array < addresses.size() ? addresses[array] : temporaries;
      address = start + (number_of(address) - arrays_[array].address);
    });
    backend_->launch(problem, step.plan, device_, stream, temporaries + temporary_bytes_);
  }
}

}  // namespace ridgeline
