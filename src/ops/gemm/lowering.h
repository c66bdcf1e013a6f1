// What linear, matmul and addmm share: their checks, and their lowering to GemmProblem.
#pragma once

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
  int64_t depth() const { return tensor.size_from_end(axis(0)); }
};

// The result's type unless the caller names one: that of a plain operand, or else bfloat16. Two plain
// operands must agree.
Dtype gemm_dtype(std::string_view a_name, const Tensor& a, std::string_view b_name, const Tensor& b);

bool broadcasts_to(const Tensor& tensor, const Dims& shape);
void check_broadcasts_to(std::string_view name, const Tensor& tensor, const Dims& result_shape);

// Which of a gated weight's 2N rows are the gate's, and which the up projection's.
struct GateRows {
  int64_t first_gate = 0;
  int64_t first_up = 0;
  int64_t step = 1;
};

// Makes b and the bias, which have both halves, the gate's, and adds the up projection's.
void split_gate(GemmProblem& problem, const GateRows& rows);

// Checked arguments. Leading axes broadcast.
struct Gemm {
  Gemm(Factor a, Factor b, const Tensor& out, const Tensor* residual) : a(a), b(b), out(out) {
    if (residual != nullptr) this->residual = *residual;
  }

  Factor a;         // If it is a vector, out has no M.
  Factor b;         // If it is a vector, out has no N.
  Tensor out;       // [..., M, N], and plain.
  Tensor residual;  // Broadcasts to out. Absent if its address is null.
  GateRows gate_rows;
  bool follows_own_launch = false;  // Which does not write b.
  Epilogue epilogue;                // Complete, but for its residual.
};

void lower_gemm(Gemm& product, Program& program);

}  // namespace ridgeline
