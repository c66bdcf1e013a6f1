#include "ops/gemm/lowering.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "dispatch/program.h"
#include "ops/axes.h"

namespace ridgeline {
namespace {

// The arrays that have a stride along each axis of the result other than N.
enum Array : uint8_t { kA, kB = kA + 3, kOut = kB + 3, kResidual, kScale, kArrays };
using GemmAxis = Axis<kArrays>;

// A vector operand counts as a matrix of one row, so the result needs an axis of size 1 for that row.
void restore_vector_axes(Gemm& gemm) {
  for (Tensor* result : {&gemm.out, &gemm.residual, &gemm.scale}) {
    if (gemm.b.tensor.rank() == 1) result->insert_unit_axis(result->rank());
    if (gemm.a.tensor.rank() == 1 && result->rank() > 0) result->insert_unit_axis(result->rank() - 1);
  }
}

GemmAxis axis_at(const Gemm& gemm, int from_end) {
  GemmAxis axis{gemm.out.size_from_end(from_end), {}};
  axis.set_operand_strides(kA, gemm.a.tensor, gemm.a.axis(from_end));
  if (from_end > 1) axis.set_operand_strides(kB, gemm.b.tensor, from_end);
  axis.strides[kOut] = gemm.out.stride_from_end(from_end);
  axis.strides[kResidual] = gemm.residual.stride_from_end(from_end);
  axis.strides[kScale] = gemm.scale.stride_from_end(from_end);
  return axis;
}

Operand operand_of(const Factor& factor) {
  const Operand operand = operand_of(factor.tensor);
  if (factor.axis(0) == 0) return operand;
  if (operand.global_scale.row_stride != 0)
    fail(Failure::kInvalidValue,
         "a global scale changes along K, but must be the same for all of a dot product");
  return operand.transposed();
}

// Whether the rows are evenly spaced in the values and in the scales, so that any axis can serve as M.
bool has_even_rows(const Operand& a) {
  const bool packed = is_pair(a.values.dtype) || a.scales.dtype == Dtype::kInt32;
  return (a.block_rows == 1 || a.block_rows == kWholeAxis) && !(packed && a.packs_rows);
}

// Scores an axis as the GEMM's M. Any axis along which b is broadcast can be M, so [batch, length, K] against
// one weight becomes one tall matrix. The contiguous axis of a or out is best. Otherwise the longest axis is,
// since it fills the most tiles. The scale is cheapest if it does not change along M.
int64_t merit_as_rows(const GemmAxis& axis) {
  if (axis.strides[kB] != 0 || axis.strides[kB + 1] != 0 || axis.strides[kB + 2] != 0) return 0;
  if (axis.strides[kScale] != 0) return 1;
  return axis.strides[kA] == 1 || axis.strides[kOut] == 1 ? std::numeric_limits<int64_t>::max() : axis.size;
}

// A residual that is broadcast along rows or columns becomes a bias, which is read once per tile instead of
// once per element.
void fold_broadcast_residual_into_bias(Epilogue& epilogue) {
  const Matrix& residual = epilogue.residual;
  const bool broadcast = residual.present() && (residual.row_stride == 0 || residual.column_stride == 0);
  if (!broadcast || epilogue.bias.present() || epilogue.scale.present() ||
      epilogue.activation.kind != ActivationKind::kNone)
    return;
  epilogue.bias = std::exchange(epilogue.residual, {});
  epilogue.bias_scale = epilogue.residual_scale;
  if (std::exchange(epilogue.relu_after_residual, false)) epilogue.activation.kind = ActivationKind::kRelu;
}

// Kernels are fastest on a row-major result, so a column-major one is computed as its transpose. But if the
// operands' dtypes differ in width, the narrower one must be b.
void orient(GemmProblem& problem) {
  const int a_bits = bits_of(problem.a.values.dtype);
  const int b_bits = bits_of(problem.b.values.dtype);
  const bool column_major = problem.out.row_stride == 1 && problem.n > 1;
  if (problem.gated() || !(a_bits == b_bits ? column_major : a_bits < b_bits)) return;
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  for (Matrix* matrix :
       {&problem.out, &problem.epilogue.bias, &problem.epilogue.residual, &problem.epilogue.scale}) {
    *matrix = matrix->transposed();
  }
}

GemmProblem make_problem(const Gemm& gemm, const Operand& a, const GemmAxis& rows,
                         const Batch<kArrays>& batch) {
  GemmProblem problem{.m = rows.size,
                      .n = gemm.out.size_from_end(0),
                      .k = gemm.a.k_size(),
                      .batch_sizes = batch.sizes(),
                      .a = a,
                      .b = operand_of(gemm.b),
                      .out = matrix_of(gemm.out),
                      .epilogue = gemm.epilogue,
                      .fast_accum = gemm.fast_accum};
  problem.epilogue.residual = matrix_of(gemm.residual);
  problem.b.pdl_safe |= gemm.follows_own_launch;
  problem.a.values.row_stride = rows.strides[kA];
  problem.a.scales.row_stride = rows.strides[kA + 1];
  (is_integer(a.values.dtype) ? problem.a.zeros : problem.a.global_scale).row_stride = rows.strides[kA + 2];
  problem.out.row_stride = rows.strides[kOut];
  problem.epilogue.residual.row_stride = rows.strides[kResidual];
  batch.place(kA, problem.a);
  batch.place(kB, problem.b);
  batch.place(kOut, problem.out);
  batch.place(kResidual, problem.epilogue.residual);
  problem.epilogue.scale = matrix_of(gemm.scale);
  problem.epilogue.scale.row_stride = rows.strides[kScale];
  batch.place(kScale, problem.epilogue.scale);
  if (problem.gated()) split_gate(problem, gemm.gate_rows);
  fold_broadcast_residual_into_bias(problem.epilogue);
  orient(problem);
  return problem;
}

}  // namespace

void check_operand_dtypes(const Arguments& arguments, int a_input, int b_input) {
  const Tensor& a = *arguments.inputs[a_input];
  const Tensor& b = *arguments.inputs[b_input];
  if (a.parts != nullptr || b.parts != nullptr || b.dtype == a.dtype) return;
  fail(Failure::kInvalidType, arguments.input_name(b_input), " is ", name_of(b.dtype), ", but must be ",
       name_of(a.dtype), " like ", arguments.input_name(a_input));
}

Dtype gemm_dtype(const Tensor& a, const Tensor& b) {
  if (is_plain(a.dtype)) return a.dtype;
  return a.parts != nullptr && b.parts == nullptr ? b.dtype : Dtype::kBfloat16;
}

bool broadcasts_to(const Tensor& tensor, const Dims& shape) {
  bool fits = tensor.rank() <= shape.size();
  for (int axis = 0; fits && axis < tensor.rank(); ++axis) {
    const int64_t size = tensor.size_from_end(axis);
    fits = size == 1 || size == shape[shape.size() - 1 - axis];
  }
  return fits;
}

void check_broadcasts_to(std::string_view name, const Tensor& tensor, const Dims& result_shape) {
  if (broadcasts_to(tensor, result_shape)) return;
  fail(Failure::kInvalidValue, name, " has shape ", tensor.shape,
       ", but must broadcast to the result's shape ", result_shape);
}

void split_gate(GemmProblem& problem, const GateRows& rows) {
  problem.b_up = problem.b.rows(rows.first_up, rows.step);
  problem.b = problem.b.rows(rows.first_gate, rows.step);
  Matrix& bias = problem.epilogue.bias;
  if (!bias.present()) return;
  std::byte* up = bias.address({}, 0, rows.first_up);
  bias.data = bias.address({}, 0, rows.first_gate);
  bias.column_stride *= rows.step;
  problem.epilogue.bias_up = bias;
  problem.epilogue.bias_up.data = up;
}

std::vector<GemmProblem> problems_of(Gemm gemm) {
  restore_vector_axes(gemm);
  Operand a = operand_of(gemm.a);
  const bool any_rows = has_even_rows(a);
  if (any_rows) a.block_rows = 1;
  Axes<kArrays> axes;
  for (int from_end = any_rows ? 1 : 2; from_end < gemm.out.rank(); ++from_end)
    axes.add(axis_at(gemm, from_end));
  const GemmAxis rows = any_rows ? axes.take_best(merit_as_rows) : axis_at(gemm, 1);
  std::vector<GemmProblem> problems;
  axes.for_each_batch(
      [&](const Batch<kArrays>& batch) { problems.push_back(make_problem(gemm, a, rows, batch)); });
  return problems;
}

bool lower_with_fused_scale(const Gemm& gemm, Program& program) {
  const std::vector<GemmProblem> problems = problems_of(gemm);
  if (!std::ranges::all_of(problems, [&](const GemmProblem& problem) { return program.fuses(problem); }))
    return false;
  for (const GemmProblem& problem : problems) program.add(problem);
  return true;
}

void lower_gemm(const Gemm& gemm, Program& program) {
  for (const GemmProblem& problem : problems_of(gemm)) program.add(problem);
}

}  // namespace ridgeline
