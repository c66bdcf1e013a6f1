// What linear, matmul and addmm share: their checks, and their lowering to GemmProblem.
#pragma once

#include <vector>

#include "dispatch/quantized.h"
#include "dispatch/schema.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// An operand as [..., rows, K]; a vector is one row.
struct Factor {
  const Tensor& tensor;
  bool transposed = false;

  int axis(int from_end) const {
    return transposed && from_end < 2 && tensor.rank() > 1 ? 1 - from_end : from_end;
  }
  int64_t rows() const { return tensor.size_from_end(axis(1)); }
  int64_t k_size() const { return tensor.size_from_end(axis(0)); }
};

// Two plain operands must have one dtype.
void check_operand_dtypes(const Arguments& arguments, int a_input, int b_input);

// The result's dtype unless the caller names one: that of a plain operand, or else bfloat16.
Dtype gemm_dtype(const Tensor& a, const Tensor& b);

bool broadcasts_to(const Tensor& tensor, const Dims& shape);
void check_broadcasts_to(std::string_view name, const Tensor& tensor, const Dims& result_shape);

// Which of a gated weight's 2N rows are the gate's, and which the up projection's.
struct GateRows {
  int64_t first_gate = 0;
  int64_t first_up = 0;
  int64_t step = 1;
};

// Splits the problem's b and bias, which hold both halves, into the gate's and the up projection's.
void split_gate(GemmProblem& problem, const GateRows& rows);

// A GEMM's checked arguments. Their leading axes broadcast.
struct Gemm {
  Gemm(Factor a, Factor b, const Tensor& out, const Tensor* residual) : a(a), b(b), out(out) {
    if (residual != nullptr) this->residual = *residual;
  }

  Factor a;         // If it is a vector, out has no M.
  Factor b;         // If it is a vector, out has no N.
  Tensor out;       // [..., M, N], and plain.
  Tensor residual;  // Broadcasts to out. Absent if its address is null.
  Tensor scale;     // Likewise.
  GateRows gate_rows;
  // Set if an earlier launch of this call, which does not write b, precedes the GEMM. Then b is safe to load
  // before the PDL wait.
  bool follows_own_launch = false;
  bool fast_accum = false;
  Epilogue epilogue;  // Its residual and scale are filled in from those above.
};

// There is more than one only if the batch axes cannot be merged into two.
std::vector<GemmProblem> problems_of(Gemm gemm);

// Adds the problems if the back end applies their scale, and returns whether it did.
bool lower_with_fused_scale(const Gemm& gemm, Program& program);

void lower_gemm(const Gemm& gemm, Program& program);

}  // namespace ridgeline
