// matmul: a @ b, with NumPy's broadcasting. addmm: alpha * (a @ b) + beta * c.
#include "core/error.h"
#include "ops/gemm/lowering.h"

namespace ridgeline {
namespace {

// addmm's lists extend matmul's.
enum Input : uint8_t { kA, kB, kC };
constexpr InputSpec kInputs[] = {{.name = "a", .kind = InputKind::kOperand},
                                 {.name = "b", .kind = InputKind::kOperand},
                                 {.name = "c", .may_be_out = true}};

// As BLAS names them: "t" marks an operand that is given transposed, which spares the caller a view.
constexpr std::array<std::string_view, 4> kLayouts = {"nn", "nt", "tn", "tt"};

enum Attribute : uint8_t { kOutDtype, kLayout, kAlpha, kBeta };
constexpr AttributeSpec kAttributes[] = {
    {"out_dtype", kOutDtypeChoices}, {"layout", kLayouts}, {"alpha"}, {"beta"}};

Factor left(const Arguments& arguments) {
  return {*arguments.inputs[kA], arguments.attributes[kLayout].choice / 2 == 1};
}
Factor right(const Arguments& arguments) {
  return {*arguments.inputs[kB], arguments.attributes[kLayout].choice % 2 == 0};
}

ResultSpec infer(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  const Tensor& b = *arguments.inputs[kB];
  if (a.rank() == 0 || b.rank() == 0) {
    fail(Failure::kInvalidValue, a.rank() == 0 ? "a" : "b", " has shape [], but needs at least one axis");
  }
  if (right(arguments).depth() != left(arguments).depth()) {
    fail(Failure::kInvalidValue, "b has shape ", b.shape, ", but needs ", left(arguments).depth(),
         right(arguments).transposed ? " rows" : " columns", " for a of shape ", a.shape);
  }

  ResultSpec result{
      .dtype = result_dtype(arguments, arguments.attributes[kOutDtype].choice, gemm_dtype("a", a, "b", b)),
      .device = a.device};
  for (int axis = std::max(a.rank(), b.rank()) - 1; axis >= 2; --axis) {
    const int64_t a_size = a.size_from_end(axis);
    const int64_t b_size = b.size_from_end(axis);
    if (a_size != b_size && a_size != 1 && b_size != 1) {
      fail(Failure::kInvalidValue, "b has shape ", b.shape,
           ", but its batch axes must broadcast with a's, of shape ", a.shape);
    }
    result.shape.push_back(a_size == 1 ? b_size : a_size);
  }
  if (a.rank() > 1) result.shape.push_back(left(arguments).rows());
  if (b.rank() > 1) result.shape.push_back(right(arguments).rows());
  if (const Tensor* c = arguments.inputs[kC]) check_broadcasts_to("c", *c, result.shape);
  return result;
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor* c = arguments.inputs[kC];
  const auto beta = static_cast<float>(arguments.attributes[kBeta].number);
  // With beta = 0, c is not read at all, so that a NaN in it cannot reach the result.
  Gemm product(left(arguments), right(arguments), *arguments.out, beta == 0 ? nullptr : c);
  if (c != nullptr) {
    product.epilogue.alpha = static_cast<float>(arguments.attributes[kAlpha].number);
    product.epilogue.residual_scale = beta;
  }
  lower_gemm(product, program);
}

}  // namespace

constinit const Operation kMatmul{"matmul", std::span(kInputs).first(2), std::span(kAttributes).first(2),
                                  infer, lower};
constinit const Operation kAddmm{"addmm", kInputs, kAttributes, infer, lower};

}  // namespace ridgeline
