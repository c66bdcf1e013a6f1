// attention_varlen and attention_paged: attention over sequences whose lengths are in the device's memory.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/attention/operands.h"
#include "ops/gemm/grouped_lowering.h"

namespace ridgeline {
namespace {

using attention::check_rank;
using attention::kK;
using attention::kQ;
using attention::kRowsFirst;
using attention::kV;

enum VarlenInput : uint8_t { kQueryStarts = attention::kOwnInputs, kKeyStarts };
constexpr InputSpec kVarlenInputs[] = {{.name = "q", .kind = ArrayKind::kOperand, .autocast = true},
                                       {.name = "k", .kind = ArrayKind::kOperand, .autocast = true},
                                       {.name = "v", .kind = ArrayKind::kOperand, .autocast = true},
                                       {.name = "sinks", .optional = true},
                                       {.name = "cu_seqlens_q", .kind = ArrayKind::kIndices},
                                       {.name = "cu_seqlens_k", .kind = ArrayKind::kIndices}};

enum PagedInput : uint8_t { kTable = kQueryStarts + 1, kLengths };
constexpr InputSpec kPagedInputs[] = {{.name = "q", .kind = ArrayKind::kOperand, .autocast = true},
                                      {.name = "k_cache", .kind = ArrayKind::kOperand, .autocast = true},
                                      {.name = "v_cache", .kind = ArrayKind::kOperand, .autocast = true},
                                      {.name = "sinks", .optional = true},
                                      {.name = "cu_seqlens_q", .kind = ArrayKind::kIndices, .optional = true},
                                      {.name = "page_table", .kind = ArrayKind::kIndices},
                                      {.name = "kv_lengths", .kind = ArrayKind::kIndices}};

// Returns the number of sequences.
int64_t check_sequences(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& starts = *arguments.inputs[kQueryStarts];
  check_rank("q", q, 3, "[tokens, heads, size]");
  if (starts.rank() != 1 || starts.empty())
    fail(Failure::kInvalidValue, "cu_seqlens_q has shape ", starts.shape, ", but must be [sequences + 1]");
  attention::check_count(
      "the sequences of all heads",
      static_cast<double>(starts.shape[0]) * static_cast<double>(std::max<int64_t>(q.shape[1], 1)));
  return starts.shape[0] - 1;
}

// `key_starts` is null for a paged cache.
void add_bounds(const Tensor& query_starts, const Tensor* key_starts, AttentionProblem& problem,
                Program& program) {
  BoundsProblem bounds{.count = static_cast<int>(query_starts.shape[0])};
  const auto side = [&](const Tensor& given, int rows) {
    return BoundsProblem::Side{indices_of(given),
                               indices_of(program.temporary({bounds.count + 2}, Dtype::kInt32)), rows};
  };
  bounds.queries = side(query_starts, problem.queries);
  if (key_starts != nullptr) bounds.keys = side(*key_starts, problem.keys);
  program.add(bounds);
  problem.sequences = bounds.count + 1;
  problem.query_starts = bounds.queries.starts;
  problem.key_starts = bounds.keys.starts;
}

void refuse_quantize_input(const Arguments& arguments) {
  if (arguments.flag(attention::kQuantizeInput))
    fail(Failure::kInvalidValue, "quantize_input is set, but only dense attention takes it");
}

void check_varlen(const Arguments& arguments) {
  refuse_quantize_input(arguments);
  check_shape("cu_seqlens_k", *arguments.inputs[kKeyStarts], {check_sequences(arguments) + 1});
  for (const int which : {kK, kV})
    check_rank(kVarlenInputs[which].name, *arguments.inputs[which], 3, "[tokens, kv_heads, head_dim]");
  attention::check_heads(arguments, {kRowsFirst, kRowsFirst}, as_dims(sizes_of(*arguments.inputs[kQ], 1)));
}

void lower_varlen(const Arguments& arguments, Program& program) {
  const attention::Operands operands(arguments, {kRowsFirst, kRowsFirst}, false, program);
  AttentionProblem problem = attention::problem_of(operands.arguments(), {kRowsFirst, kRowsFirst});
  problem.aligns_ends = true;
  add_bounds(*arguments.inputs[kQueryStarts], arguments.inputs[kKeyStarts], problem, program);
  program.add(problem);
}

attention::Layouts paged_layouts(const Arguments& arguments) {
  if (arguments.inputs[kQueryStarts] != nullptr) return {kRowsFirst, kRowsFirst};
  return {arguments.inputs[kQ]->rank() == 3 ? attention::kOneToken : attention::kHeadsFirst, kRowsFirst};
}

void check_paged(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  const Tensor& k = *arguments.inputs[kK];
  const Tensor& v = *arguments.inputs[kV];
  const Tensor& table = *arguments.inputs[kTable];
  const bool packed = arguments.inputs[kQueryStarts] != nullptr;
  if (!packed && q.rank() != 3) check_rank("q", q, 4, "[batch, heads, length, size] or [batch, heads, size]");
  const int64_t sequences = packed ? check_sequences(arguments) : q.shape[0];
  refuse_quantize_input(arguments);
  for (const int which : {kK, kV}) {
    const Tensor& cache = *arguments.inputs[which];
    check_rank(kPagedInputs[which].name, cache, 4, "[pages, page_size, kv_heads, head_dim]");
    if (cache.parts != nullptr && !attention::has_row_scales(cache))
      fail(Failure::kInvalidValue, kPagedInputs[which].name,
           " is a Quantized, so it must be FP8 with floating-point scales, in blocks of (-1, -1) or (1, -1), "
           "and have no global scale");
  }
  if (v.shape[0] != k.shape[0])
    fail(Failure::kInvalidValue, "v_cache has shape ", v.shape, ", but must have k_cache's ", k.shape[0],
         " pages");
  attention::check_paging(k, table, sequences);
  check_shape("kv_lengths", *arguments.inputs[kLengths], {sequences});
  attention::check_heads(arguments, paged_layouts(arguments), as_dims(sizes_of(q, 1)));
}

void lower_paged(const Arguments& arguments, Program& program) {
  const attention::Operands operands(arguments, paged_layouts(arguments), true, program);
  AttentionProblem problem = attention::problem_of(operands.arguments(), paged_layouts(arguments));
  attention::add_paging(problem, *arguments.inputs[kK], *arguments.inputs[kTable],
                        *arguments.inputs[kLengths]);
  if (const Tensor* starts = arguments.inputs[kQueryStarts]) add_bounds(*starts, nullptr, problem, program);
  program.add(problem);
}

void adapt_paged_fields(CFields& fields) {
  attention::adapt_c_fields(fields);
  fields.rename("k_quantization", "k_cache_quantization");
  fields.rename("v_quantization", "v_cache_quantization");
}

const Registered kAttentionVarlen({.name = "attention_varlen",
                                   .inputs = kVarlenInputs,
                                   .attributes = attention::kAttributes,
                                   .results = attention::kResults,
                                   .check = check_varlen,
                                   .infer = attention::infer_from_queries,
                                   .lower = lower_varlen,
                                   .adapt_c_fields = attention::adapt_c_fields});

const Registered kAttentionPaged({.name = "attention_paged",
                                  .inputs = kPagedInputs,
                                  .attributes = attention::kAttributes,
                                  .results = attention::kResults,
                                  .check = check_paged,
                                  .infer = attention::infer_from_queries,
                                  .lower = lower_paged,
                                  .adapt_c_fields = adapt_paged_fields});

}  // namespace
}  // namespace ridgeline
