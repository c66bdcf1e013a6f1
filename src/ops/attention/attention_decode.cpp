// attention_decode: rope_and_cache and then attention_paged, for one new token of each sequence.
#include "core/error.h"
#include "dispatch/c_fields.h"
#include "ops/attention/attention_rules.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/rope/rope.h"

namespace ridgeline {
namespace {

enum Input : uint8_t {
  kQ,
  kK,
  kV,
  kKeyCache,
  kValueCache,
  kTable,
  kLengths,
  kCos,
  kSin,
  kQueryNorm,
  kKeyNorm,
  kSinks
};
constexpr InputSpec kInputs[] = {{.name = "q"},
                                 {.name = "k"},
                                 {.name = "v"},
                                 {.name = "k_cache", .written = true},
                                 {.name = "v_cache", .written = true},
                                 {.name = "page_table", .kind = ArrayKind::kIndices},
                                 {.name = "kv_lengths", .kind = ArrayKind::kIndices},
                                 {.name = "cos", .optional = true},
                                 {.name = "sin", .optional = true},
                                 {.name = "q_norm", .optional = true},
                                 {.name = "k_norm", .optional = true},
                                 {.name = "sinks", .optional = true}};

// `scale` and `softcap` are as in attention. A `window` of -1 has no limit.
enum Attribute : uint8_t {
  kInterleaved,
  kFullTables,
  kEpsilon,
  kWeightOffset,
  kScale,
  kWindow,
  kSoftcap,
  kLoadEarly
};
constexpr AttributeSpec kAttributes[] = {
    AttributeSpec::flag("interleaved"), AttributeSpec::flag("full_tables"),
    AttributeSpec::real("eps"),         AttributeSpec::real("weight_offset"),
    AttributeSpec::real("scale"),       AttributeSpec::integer("window"),
    AttributeSpec::real("softcap"),     AttributeSpec::flag("load_early")};

// The lengths stand in for the slots, which have the same shape.
Arguments as_rope_and_cache(const Arguments& arguments, const Tensor* turned_q) {
  const auto& in = arguments.inputs;
  return {&operation_named("rope_and_cache"),
          {in[kQ], in[kK], in[kV], in[kCos], in[kSin], nullptr, in[kKeyCache], in[kValueCache], in[kLengths],
           in[kQueryNorm], in[kKeyNorm]},
          {turned_q},
          arguments.attributes};
}

Arguments as_attention_paged(const Arguments& arguments, const Tensor* turned_q) {
  const auto& in = arguments.inputs;
  Arguments paged{&operation_named("attention_paged"),
                  {turned_q, in[kKeyCache], in[kValueCache], in[kSinks], nullptr, in[kTable], in[kLengths]},
                  arguments.results};
  while (paged.attributes.size() < std::ssize(attention::kAttributes)) paged.attributes.push_back({});
  paged.attributes[attention::kScale] = arguments.attributes[kScale];
  paged.attributes[attention::kWindow].integers = {arguments.integer(kWindow), -1};
  paged.attributes[attention::kSoftcap] = arguments.attributes[kSoftcap];
  return paged;
}

void check(const Arguments& arguments) {
  const Tensor* q = arguments.inputs[kQ];
  attention::check_rank("q", *q, 3, "[batch, heads, head_dim]");
  for (const Arguments& part : {as_attention_paged(arguments, q), as_rope_and_cache(arguments, nullptr)})
    part.operation->check(part);
}

ResultTypes infer(const Arguments& arguments) {
  Sizes shape = sizes_of(*arguments.inputs[kQ], 1);
  shape.push_back(size_from_end(*arguments.inputs[kValueCache], 0));
  return {{shape, arguments.inputs[kQ]->dtype}};
}

DecodeProblem problem_of(const Arguments& arguments, const Tensor& turned_q) {
  DecodeProblem problem{rope_and_cache_problem(as_rope_and_cache(arguments, &turned_q)),
                        attention::problem_of(as_attention_paged(arguments, &turned_q),
                                              {attention::kOneToken, attention::kRowsFirst}),
                        arguments.flag(kLoadEarly)};
  const Tensor& cache = *arguments.inputs[kKeyCache];
  attention::add_paging(problem.attention, cache, *arguments.inputs[kTable], *arguments.inputs[kLengths]);
  problem.rope.slots = {};
  problem.rope.paging = problem.attention.paging;
  problem.rope.capacity = problem.attention.keys;
  return problem;
}

void lower(const Arguments& arguments, Program& program) {
  const Tensor& q = *arguments.inputs[kQ];
  if (q.shape[0] == 0) return;
  if (const DecodeProblem fused = problem_of(arguments, q); program.fuses(fused)) return program.add(fused);
  const DecodeProblem parts = problem_of(arguments, program.temporary(q.shape, q.dtype));
  program.add(parts.rope);
  if (!arguments.out()->empty()) program.add(parts.attention);
}

void adapt_c_fields(CFields& fields) {
  attention::adapt_c_scale(fields);
  if (fields.take<int64_t>("has_window") == 0) fields.at<int64_t>("window") = -1;
}

const Registered kAttentionDecode({.name = "attention_decode",
                                   .inputs = kInputs,
                                   .attributes = kAttributes,
                                   .check = check,
                                   .infer = infer,
                                   .lower = lower,
                                   .adapt_c_fields = adapt_c_fields});

}  // namespace
}  // namespace ridgeline
