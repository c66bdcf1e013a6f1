// matmul: a @ b, with NumPy's broadcasting. addmm: alpha * (a @ b) + beta * c.
#include "core/error.h"
#include "ops/gemm/lowering.h"

namespace ridgeline {
namespace {

// matmul's inputs and attributes are a prefix of addmm's.
enum Input : uint8_t { kA, kB, kC };
constexpr InputSpec kInputs[] = {
    {.name = "a", .kind = ArrayKind::kOperand, .autocast = true},
    {.name = "b", .kind = ArrayKind::kOperand, .autocast = true, .is_weight = true},
    {.name = "c", .may_be_out = true}};

// As BLAS names them: "t" marks an operand that is given transposed, which spares the caller a view.
constexpr std::array<std::string_view, 4> kLayouts = {"nn", "nt", "tn", "tt"};

enum Attribute : uint8_t { kOutDtype, kLayout, kAlpha, kBeta };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::choice("out_dtype", kOutDtypeChoices),
                                         AttributeSpec::choice("layout", kLayouts),
                                         AttributeSpec::real("alpha"), AttributeSpec::real("beta")};

constexpr WeightSpec kWeight{WeightSpec::kColumnsOfK, "[..., K, N]", 1, kMaxRank};

Factor left(const Arguments& arguments) {
  return {*arguments.inputs[kA], arguments.choice(kLayout) / 2 == 1};
}
Factor right(const Arguments& arguments) {
  return {*arguments.inputs[kB], arguments.choice(kLayout) % 2 == 0};
}

Sizes result_shape(const Arguments& arguments) {
  Sizes shape = broadcast(sizes_of(*arguments.inputs[kA], 2), sizes_of(*arguments.inputs[kB], 2));
  for (const Factor& factor : {left(arguments), right(arguments)}) {
    if (factor.tensor.rank() > 1) shape.push_back(size_from_end(factor.tensor, factor.axis(1)));
  }
  return shape;
}

void check(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  const Tensor& b = *arguments.inputs[kB];
  if (a.rank() == 0 || b.rank() == 0) {
    fail(Failure::kInvalidValue, a.rank() == 0 ? "a" : "b", " has shape [], but needs at least one axis");
  }
  if (right(arguments).k_size() != left(arguments).k_size()) {
    fail(Failure::kInvalidValue, "b has shape ", b.shape, ", but needs ", left(arguments).k_size(),
         right(arguments).transposed ? " rows" : " columns", " for a of shape ", a.shape);
  }
  check_operand_dtypes(arguments, kA, kB);
  for (int axis = std::max(a.rank(), b.rank()) - 1; axis >= 2; --axis) {
    const int64_t a_size = a.size_from_end(axis);
    const int64_t b_size = b.size_from_end(axis);
    if (a_size != b_size && a_size != 1 && b_size != 1) {
      fail(Failure::kInvalidValue, "b has shape ", b.shape,
           ", but its batch axes must broadcast with a's, of shape ", a.shape);
    }
  }
  if (const Tensor* c = arguments.inputs[kC]) check_broadcasts_to("c", *c, as_dims(result_shape(arguments)));
}

ResultTypes infer(const Arguments& arguments) {
  const Dtype usual = gemm_dtype(*arguments.inputs[kA], *arguments.inputs[kB]);
  return {{result_shape(arguments), result_dtype(arguments, arguments.choice(kOutDtype), usual)}};
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor* c = arguments.inputs[kC];
  const auto beta = c != nullptr ? static_cast<float>(arguments.real(kBeta)) : 0.0F;
  // With beta = 0, c is not read at all, so that a NaN in it cannot reach the result.
  Gemm gemm(left(arguments), right(arguments), *arguments.out(), beta == 0 ? nullptr : c);
  if (c != nullptr) {
    gemm.epilogue.alpha = static_cast<float>(arguments.real(kAlpha));
    gemm.epilogue.residual_scale = beta;
  }
  lower_gemm(gemm, program);
}

const Registered kMatmul({.name = "matmul",
                          .inputs = std::span(kInputs).first(2),
                          .attributes = std::span(kAttributes).first(2),
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .weight = kWeight});

const Registered kAddmm({.name = "addmm",
                         .inputs = kInputs,
                         .attributes = kAttributes,
                         .check = check,
                         .infer = infer,
                         .lower = lower,
                         .weight = kWeight});

}  // namespace
}  // namespace ridgeline
