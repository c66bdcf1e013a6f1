// The problem of reducing one axis of an array by a float64 sum, whole or in chunks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace ridgeline {

// One axis of the results. Its steps are in bytes.
struct SumAxis {
  int64_t size = 1;
  int64_t x_step = 0;
  int64_t out_step = 0;
};

struct SumProblem {
  // The terms of one result.
  struct Terms {
    const std::byte* first;
    int64_t count;
    std::byte* result;
  };

  std::byte* x = nullptr;
  std::byte* out = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Dtype out_dtype = Dtype::kFloat32;
  bool across = false;  // Whether neighbours in x belong to different results, along `lanes`.
  int64_t length = 0;
  int64_t step = 0;
  int64_t chunk_length = 1;
  // The axes of the results, fastest first.
  SumAxis lanes;
  SumAxis chunks;
  SumAxis inner;
  SumAxis outer;

  RL_HOST_DEVICE int64_t results() const { return lanes.size * chunks.size * inner.size * outer.size; }

  RL_HOST_DEVICE Terms terms_of(int64_t result) const {
    Terms terms{x, 0, out};
    const auto advance = [&](const SumAxis& axis) -> int64_t {
      if (axis.size == 1) return 0;
      // Most problems have one long axis, and then no division.
      const int64_t rest = result < axis.size ? 0 : result / axis.size;
      const int64_t index = result - rest * axis.size;
      result = rest;
      terms.first += index * axis.x_step;
      terms.result += index * axis.out_step;
      return index;
    };
    advance(lanes);
    terms.count = smaller(chunk_length, length - advance(chunks) * chunk_length);
    advance(inner);
    advance(outer);
    return terms;
  }
};

template <class Visit>
void for_each_address(SumProblem& problem, Visit&& visit) {
  auto& [x, out, dtype, out_dtype, across, length, step, chunk_length, lanes, chunks, inner, outer] = problem;
  for (std::byte** address : {&x, &out}) visit(*address);
}

template <Dtype kDtype>
RL_HOST_DEVICE auto load_term(const std::byte* address) {
  if constexpr (kDtype == Dtype::kFloat64) {
    return read_at<double>(address);
  } else {
    return upcast(load_bits(address, kDtype), kDtype);
  }
}

RL_HOST_DEVICE void store_sum(std::byte* address, Dtype dtype, double sum) {
  if (dtype == Dtype::kFloat64) return write_at(address, sum);
  store_bits(address, dtype, round_to(static_cast<float>(sum), dtype));
}

// Like visit_dtype, with float64 too.
template <class Visitor>
void visit_summed_dtype(Dtype dtype, Visitor&& visit) {
  if (dtype == Dtype::kFloat64) return visit(DtypeConstant<Dtype::kFloat64>());
  if (dtype == Dtype::kFloat32) return visit(DtypeConstant<Dtype::kFloat32>());
  if (dtype == Dtype::kFloat16) return visit(DtypeConstant<Dtype::kFloat16>());
  visit(DtypeConstant<Dtype::kBfloat16>());
}

}  // namespace ridgeline
