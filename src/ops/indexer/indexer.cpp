// indexer_logits and indexer_logits_paged: the logits with which DeepSeek's sparse attention chooses its
// keys.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/attention/attention_rules.h"
#include "ops/gemm/grouped_lowering.h"

namespace ridgeline {
namespace {

using attention::check_count;
using attention::check_rank;

enum Input : uint8_t { kQ, kK, kWeights, kStarts, kEnds, kTable = kStarts };
constexpr InputSpec kDenseInputs[] = {{.name = "q", .kind = ArrayKind::kOperandOrBareFp8},
                                      {.name = "k", .kind = ArrayKind::kOperandOrBareFp8},
                                      {.name = "weights"},
                                      {.name = "starts", .kind = ArrayKind::kIndices},
                                      {.name = "ends", .kind = ArrayKind::kIndices}};
constexpr InputSpec kPagedInputs[] = {{.name = "q", .kind = ArrayKind::kOperandOrBareFp8},
                                      {.name = "k_cache", .kind = ArrayKind::kOperandOrBareFp8},
                                      {.name = "weights"},
                                      {.name = "page_table", .kind = ArrayKind::kIndices},
                                      {.name = "kv_lengths", .kind = ArrayKind::kIndices}};

// A `max_keys` of 0 means that it is not given.
enum Attribute : uint8_t { kMaxKeys, kLeavesRest, kOutDtype };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::integer("max_keys"),
                                         AttributeSpec::flag("leave_rest"),
                                         AttributeSpec::choice("out_dtype", kOutDtypeChoices)};
constexpr ResultSpec kResults[] = {{.kind = ArrayKind::kPlain}};

void check_operands(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const std::string_view k_name = arguments.input_name(kK);
  if (q.parts != nullptr)
    fail(Failure::kInvalidType,
         "q is a Quantized, but must be an array: pass its data, and multiply weights by its scales");
  if (k.parts != nullptr && !attention::has_row_scales(k))
    fail(Failure::kInvalidValue, k_name,
         " is a Quantized, so it must be FP8 with floating-point scales, in blocks of (-1, -1) or (1, -1), "
         "and have "
         "no global scale");
  if (k.shape.back() != q.shape.back())
    fail(Failure::kInvalidValue, k_name, " has shape ", k.shape, ", but must have q's head size, ",
         q.shape.back());
  check_shape("weights", *arguments.inputs[kWeights], as_dims(sizes_of(q, 1)));
  check_shape(arguments.input_name(kEnds), *arguments.inputs[kEnds], as_dims(sizes_of(q, 2)));
  check_count("the columns", static_cast<double>(checked_count("max_keys", arguments.integer(kMaxKeys), 0)));
  check_count("the queries",
              static_cast<double>(q.size_from_end(2)) * static_cast<double>(q.size_from_end(3)));
  check_count("a query's values",
              static_cast<double>(q.size_from_end(0)) * static_cast<double>(q.size_from_end(1)));
}

ResultTypes result_type(const Arguments& arguments, const Size& keys) {
  Sizes shape = sizes_of(*arguments.inputs[kQ], 2);
  shape.push_back(arguments.integer(kMaxKeys) > 0 ? Size(arguments.integer(kMaxKeys)) : keys);
  return {{shape, result_dtype(arguments, arguments.choice(kOutDtype), Dtype::kFloat32)}};
}

// The two forms differ only in a leading axis, which the dense one lacks.
IndexerProblem problem_of(const Arguments& arguments) {
  constexpr attention::Layout kRows{.batch = 2, .head = kMaxRank, .row = 1};
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const auto size = [](const Tensor& tensor, int axis) {
    return static_cast<int>(tensor.size_from_end(axis));
  };
  return {.sequences = size(q, 3),
          .queries = size(q, 2),
          .heads = size(q, 1),
          .head_dim = size(q, 0),
          .keys = size(k, 1),
          .columns = size(*arguments.out(), 0),
          .q = attention::matrices_of(q, attention::kRowsFirst),
          .k = attention::matrices_of(k, kRows),
          .k_scales = attention::scales_of(k, kRows),
          .weights = attention::matrices_of(*arguments.inputs[kWeights], kRows),
          .out = attention::matrices_of(*arguments.out(), kRows),
          .ends = indices_of(*arguments.inputs[kEnds]),
          .fills = !arguments.flag(kLeavesRest)};
}

void check_dense(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  check_rank("q", q, 3, "[queries, heads, head_dim]");
  check_rank("k", *arguments.inputs[kK], 2, "[keys, head_dim]");
  check_operands(arguments);
  check_shape("starts", *arguments.inputs[kStarts], {q.shape[0]});
  check_count("the keys", static_cast<double>(arguments.inputs[kK]->shape[0]));
}

ResultTypes infer_dense(const Arguments& arguments) {
  return result_type(arguments, size_from_end(*arguments.inputs[kK], 1));
}

void lower_dense(const Arguments& arguments, Program& program) {
  IndexerProblem problem = problem_of(arguments);
  problem.starts = indices_of(*arguments.inputs[kStarts]);
  problem.from_starts = arguments.integer(kMaxKeys) > 0;
  program.add(problem);
}

void check_paged(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  check_rank("q", q, 4, "[batch, queries, heads, head_dim]");
  check_rank("k_cache", *arguments.inputs[kK], 3, "[pages, page_size, head_dim]");
  check_operands(arguments);
  attention::check_paging(*arguments.inputs[kK], *arguments.inputs[kTable], q.shape[0]);
}

ResultTypes infer_paged(const Arguments& arguments) {
  return result_type(arguments,
                     size_from_end(*arguments.inputs[kTable], 0) * size_from_end(*arguments.inputs[kK], 1));
}

void lower_paged(const Arguments& arguments, Program& program) {
  IndexerProblem problem = problem_of(arguments);
  problem.keys = attention::capacity_of(*arguments.inputs[kK], *arguments.inputs[kTable]);
  problem.paging = attention::paging_of(*arguments.inputs[kK], *arguments.inputs[kTable]);
  program.add(problem);
}

void adapt_paged_fields(CFields& fields) { fields.rename("k_quantization", "k_cache_quantization"); }

const Registered kDense({.name = "indexer_logits",
                         .inputs = kDenseInputs,
                         .attributes = kAttributes,
                         .results = kResults,
                         .check = check_dense,
                         .infer = infer_dense,
                         .lower = lower_dense});

const Registered kPaged({.name = "indexer_logits_paged",
                         .inputs = kPagedInputs,
                         .attributes = kAttributes,
                         .results = kResults,
                         .check = check_paged,
                         .infer = infer_paged,
                         .lower = lower_paged,
                         .adapt_c_fields = adapt_paged_fields});

}  // namespace
}  // namespace ridgeline
