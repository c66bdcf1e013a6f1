// A program that can run again, with no checking, lowering or planning, for a call that differs only in where
// its arrays are. It holds nothing of their contents.
#pragma once

#include <vector>

#include "dispatch/overlap.h"
#include "dispatch/program.h"

namespace ridgeline {

inline constexpr int kMaxArrays = kMaxInputs + kMaxResults + 2 * kMaxQuantized;

// The addresses of the inputs that are present, and then of the results. A quantised array has one for each
// part.
using Addresses = SmallVector<std::byte*, kMaxArrays>;

class CachedProgram {
 public:
  // The program's arguments must have passed check_memory. `workspace` is the one that it is launched with.
  CachedProgram(const Program& program, void* workspace);

  // Whether check_memory would accept arrays at these addresses, and the planner would make the same choices.
  // It is also false if only the full overlap check could tell.
  bool suits(const Addresses& addresses) const;

  size_t workspace_bytes() const { return workspace_bytes_; }
  void launch(const Addresses& addresses, void* stream, void* workspace) const;

 private:
  struct Array {
    int64_t address;
    Span span;
    bool written;
  };
  struct Pair {
    int first;
    int second;
  };

  void add_arrays(const Tensor* tensor, bool written);
  void relate_arrays();
  void find_owners();
  int64_t distance_moved(const Addresses& addresses, int array) const;

  const Backend* backend_;
  int device_;
  size_t workspace_bytes_;
  size_t temporary_bytes_;
  std::vector<Program::Step> steps_;
  std::vector<Array> arrays_;   // In the order of Addresses, and then all the temporaries as one array.
  std::vector<Pair> together_;  // Pairs whose spans intersected, which must move by the same distance.
  std::vector<Pair> apart_;     // Pairs with a written array, whose spans must stay disjoint.
  std::vector<int> owners_;     // For each address in the steps, the array that it points into.
  bool usable_ = true;
};

}  // namespace ridgeline
