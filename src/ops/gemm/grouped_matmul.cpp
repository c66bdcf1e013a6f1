// grouped_matmul: a[rows of group g] @ b[g].T, with the groups and scales as other libraries lay them out. It
// is private to the compatibility layers, and leaves rows in no group as they were.
#include <algorithm>

#include "core/error.h"
#include "dispatch/program.h"
#include "ops/gemm/grouped_lowering.h"

namespace ridgeline {
namespace {

// `padded_scales` is [K / 128, rows], for an `a` that is bare FP8.
enum Input : uint8_t { kA, kB, kIndices, kSizes, kPaddedScales };
constexpr InputSpec kInputs[] = {{.name = "a", .kind = ArrayKind::kOperandOrBareFp8},
                                 {.name = "b", .kind = ArrayKind::kOperand},
                                 {.name = "groups", .kind = ArrayKind::kIndices},
                                 {.name = "sizes", .kind = ArrayKind::kIndices, .optional = true},
                                 {.name = "padded_scales", .optional = true}};

// In the order of GroupLayout, from kStarts on.
constexpr std::array<std::string_view, 4> kLayouts = {"starts", "aligned_ends", "row_ids", "sizes"};

// `expected_rows` is for one group, and 0 if unknown.
enum Attribute : uint8_t { kOutDtype, kLayout, kAlignment, kExpectedRows };
constexpr AttributeSpec kAttributes[] = {
    AttributeSpec::choice("out_dtype", kOutDtypeChoices), AttributeSpec::choice("layout", kLayouts),
    AttributeSpec::integer("alignment"), AttributeSpec::integer("expected_rows")};

constexpr int64_t kScaleBlockK = 128;

GroupLayout layout_of(const Arguments& arguments) {
  return static_cast<GroupLayout>(static_cast<int>(GroupLayout::kStarts) + arguments.choice(kLayout));
}

void check_padded_scales(const Arguments& arguments, const Tensor& scales) {
  const Tensor& a = *arguments.inputs[kA];
  if (a.parts != nullptr || is_plain(a.dtype) || layout_of(arguments) != GroupLayout::kStarts)
    fail(Failure::kInvalidType,
         "padded_scales is given, but goes only with bare FP8 and the layout 'starts'");
  const int64_t blocks = ceil_div(a.shape[1], kScaleBlockK);
  if (scales.rank() != 2 || scales.shape[0] != blocks || (scales.shape[1] == 0 && a.shape[0] > 0)) {
    fail(Failure::kInvalidValue, "padded_scales has shape ", scales.shape, ", but must be [", blocks,
         ", padded rows] for a of shape ", a.shape);
  }
}

void check(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  const Tensor& b = *arguments.inputs[kB];
  const GroupLayout layout = layout_of(arguments);
  if (const int rank = layout == GroupLayout::kSizes ? 3 : 2; a.rank() != rank)
    fail(Failure::kInvalidValue, "a has shape ", a.shape, ", but needs ", rank, " axes");
  check_grouped_weight("b", b, a.shape.back());
  const int64_t groups = b.shape[0];
  if (layout == GroupLayout::kSizes) check_shape("a", a, {groups, a.shape[1], a.shape[2]});
  check_shape("groups", *arguments.inputs[kIndices], {layout == GroupLayout::kRowIds ? a.shape[0] : groups});
  if (layout == GroupLayout::kStarts) {
    if (arguments.inputs[kSizes] == nullptr)
      fail(Failure::kInvalidType, "sizes is missing, but must be an array");
    check_shape("sizes", *arguments.inputs[kSizes], {groups});
  }
  if (const Tensor* scales = arguments.inputs[kPaddedScales]) check_padded_scales(arguments, *scales);
  checked_count("alignment", arguments.integer(kAlignment), 1);
  if (is_plain(a.dtype)) check_operand_dtypes(arguments, kA, kB);
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& a = *arguments.inputs[kA];
  const Tensor& b = *arguments.inputs[kB];
  Sizes shape = sizes_of(a, 1);
  shape.push_back(size_from_end(b, 1));
  return {{shape, result_dtype(arguments, arguments.choice(kOutDtype), gemm_dtype(a, b))}};
}

void lower(const Arguments& arguments, Program& program) {
  GemmProblem problem = problem_of({.x = *arguments.inputs[kA],
                                    .weight = *arguments.inputs[kB],
                                    .out = *arguments.out(),
                                    .groups = {.layout = layout_of(arguments),
                                               .alignment = arguments.integer(kAlignment),
                                               .indices = indices_of(*arguments.inputs[kIndices])}});
  if (const int64_t expected = arguments.integer(kExpectedRows); expected >= 1 && expected <= INT32_MAX)
    problem.groups.expected_rows = std::min(expected, problem.m) * problem.groups.count;
  if (const Tensor* sizes = arguments.inputs[kSizes]) problem.groups.sizes = indices_of(*sizes);
  if (const Tensor* scales = arguments.inputs[kPaddedScales]) {
    problem.a.scales = matrix_of(*scales).transposed();
    problem.a.block_columns = kScaleBlockK;
    problem.groups.padded_scale_rows = scales->shape[1];
  }
  program.add(problem);
}

const Registered kGroupedMatmul({.name = "grouped_matmul",
                                 .inputs = kInputs,
                                 .attributes = kAttributes,
                                 .check = check,
                                 .infer = infer,
                                 .lower = lower});

}  // namespace
}  // namespace ridgeline
