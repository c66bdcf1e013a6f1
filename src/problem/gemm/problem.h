// The GEMM problem, which every matmul is lowered to.
#pragma once

#include <cstdint>

#include "core/epilogue.h"
#include "core/operand.h"
#include "problem/gemm/groups.h"

namespace ridgeline {

// out[m, n] = epilogue(a[m, k] x b[n, k]^T), for every batch index. `m` and `n` are never 0.
// A gated GEMM has a second right-hand operand, `b_up`, which differs from b only in its first row: every
// gate layout reduces to that pair of views. Both are broadcast along the outer batch axis.
// In a grouped GEMM, the inner batch index is the group, and only that group's rows are computed.
struct GemmProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  BatchIndex batch_sizes{1, 1};
  Operand a;
  Operand b;
  Operand b_up;
  Matrix out;
  // If present, `out` is E4M3, and these are its fp32 scales, as `quantize` makes them by default. A back end
  // is given them only if its `quantizes_result` has accepted the problem.
  Matrix out_scales;
  Epilogue epilogue;
  Groups groups;
  // If a's rows are overlapping convolution windows, the number of rows that share each value in memory.
  int a_repeats = 1;
  bool a_has_windows = false;  // Whether this is an implicit GEMM.
  bool fast_accum = false;     // Whether FP8 tensor cores may keep the whole sum in their short accumulators.

  RL_HOST_DEVICE bool gated() const { return epilogue.activation.gated(); }
  RL_HOST_DEVICE bool quantized() const { return !is_plain(a.values.dtype) || !is_plain(b.values.dtype); }
  int64_t a_rows() const { return groups.gathers() ? groups.source_rows : m; }
  RL_HOST_DEVICE int64_t batch_count() const { return batch_sizes.outer * batch_sizes.inner; }
};

template <class Visit>
void for_each_address(GemmProblem& problem, Visit&& visit) {
  auto& [m, n, k, batch_sizes, a, b, b_up, out, out_scales, epilogue, groups, a_repeats, a_has_windows,
         fast_accum] = problem;
  for (Operand* operand : {&a, &b, &b_up}) for_each_address(*operand, visit);
  for (Matrix* matrix : {&out, &out_scales}) visit(matrix->data);
  for_each_address(epilogue, visit);
  for_each_address(groups, visit);
}

}  // namespace ridgeline
