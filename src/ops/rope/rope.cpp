// rope and rope_and_cache: rotary position embedding, alone or with the write to a paged KV cache.
#include "ops/rope/rope.h"

#include "core/error.h"
#include "ops/attention/attention_rules.h"
#include "ops/axes.h"
#include "ops/gemm/grouped_lowering.h"
#include "ops/norm/norm.h"

namespace ridgeline {
namespace {

enum Attribute : uint8_t { kInterleaved, kFullTables, kEpsilon, kWeightOffset };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::flag("interleaved"),
                                         AttributeSpec::flag("full_tables"), AttributeSpec::real("eps"),
                                         AttributeSpec::real("weight_offset")};

constexpr int64_t kLongestAxis = 1 << 24;

int64_t turned_by(const Arguments& arguments, const Tensor* cos) {
  return cos == nullptr ? 0 : cos->shape.back() * (arguments.flag(kFullTables) ? 1 : 2);
}

Rotation rotation_of(const Arguments& arguments, const Tensor* cos) {
  return {static_cast<int>(turned_by(arguments, cos)), arguments.flag(kInterleaved),
          arguments.flag(kFullTables), checked_epsilon(arguments.real(kEpsilon)),
          static_cast<float>(arguments.real(kWeightOffset))};
}

void check_tables(const Arguments& arguments, const Tensor& cos, const Tensor& sin, int64_t head_dim) {
  check_shape("sin", sin, cos.shape);
  if (cos.rank() > 0 && turned_by(arguments, &cos) <= head_dim && turned_by(arguments, &cos) % 2 == 0) return;
  fail(Failure::kInvalidValue, "cos has shape ", cos.shape, ", but must have one column for each ",
       arguments.flag(kFullTables) ? "value of each pair" : "pair", " that turns, in a head of ", head_dim);
}

void check_norm(std::string_view name, const Tensor* norm, int64_t head_dim) {
  if (norm != nullptr) check_shape(name, *norm, {head_dim});
}

namespace rope {

enum Array : uint8_t { kX, kCos, kSin, kNorm, kOut = kNorm, kArrays };
constexpr InputSpec kInputs[] = {
    {.name = "x", .may_be_out = true}, {.name = "cos"}, {.name = "sin"}, {.name = "norm", .optional = true}};

// Whether the weight is that of one norm over all the heads of a token.
bool spans_heads(const Tensor* norm, const Tensor& x) {
  const int64_t heads = x.size_from_end(1);
  return norm != nullptr && heads > 1 && heads <= kLongestAxis && norm->shape == Dims{heads * x.shape.back()};
}

void check(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  if (x.rank() == 0 || x.shape.back() > kLongestAxis)
    fail(Failure::kInvalidValue, "x has shape ", x.shape,
         ", but must be [..., head_dim], with a head_dim of at most 2^24");
  const Tensor& cos = *arguments.inputs[kCos];
  check_tables(arguments, cos, *arguments.inputs[kSin], x.shape.back());
  Dims tables = x.shape;
  tables.back() = cos.shape.back();
  if (!broadcasts_to(cos, tables))
    fail(Failure::kInvalidValue, "cos has shape ", cos.shape, ", but must broadcast to ", tables);
  if (!spans_heads(arguments.inputs[kNorm], x)) check_norm("norm", arguments.inputs[kNorm], x.shape.back());
  checked_epsilon(arguments.real(kEpsilon));
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& x = *arguments.inputs[kX];
  return {{.shape = sizes_of(x), .dtype = x.dtype, .order = attention::order_following(x, x.rank())}};
}

// The problem's tokens are the longest axis. Its heads are the next, or x's own under a norm over tokens.
std::vector<RopeProblem> problems_of(const Arguments& arguments, const Tensor& x, const Tensor* norm) {
  const Tensor* tensors[kArrays] = {&x, arguments.inputs[kCos], arguments.inputs[kSin], arguments.out()};
  const auto axis_at = [&](int from_end) {
    Axis<kArrays> axis{x.size_from_end(from_end), {}};
    for (int array = 0; array < kArrays; ++array)
      axis.strides[array] = tensors[array]->stride_from_end(from_end);
    return axis;
  };
  const bool norms_tokens = spans_heads(norm, x);
  Axes<kArrays> axes;
  for (int from_end = norms_tokens ? 2 : 1; from_end < x.rank(); ++from_end) axes.add(axis_at(from_end));
  const Axis<kArrays> tokens = axes.take_longest();
  const Axis<kArrays> heads = norms_tokens ? axis_at(1) : axes.take_best([](const auto& axis) {
    return axis.size <= kLongestAxis ? axis.size : 0;
  });
  Matrix weight = optional_matrix(norm);
  if (norms_tokens) weight.row_stride = x.shape.back() * weight.column_stride;
  std::vector<RopeProblem> problems;
  axes.for_each_index([&](const auto& offsets) {
    const auto matrix = [&](int array) {
      const Tensor& of = *tensors[array];
      return Matrix{of.data + offsets[array] * size_of(of.dtype),
                    of.dtype,
                    heads.strides[array],
                    of.stride_from_end(0),
                    {tokens.strides[array]}};
    };
    const bool turns = !tensors[kCos]->empty();
    problems.push_back({.tokens = tokens.size,
                        .rotation = rotation_of(arguments, tensors[kCos]),
                        .arrays = {{static_cast<int>(heads.size), static_cast<int>(x.shape.back()), turns,
                                    false, matrix(kX), matrix(kOut), weight}},
                        .cos = turns ? matrix(kCos) : Matrix{},
                        .sin = turns ? matrix(kSin) : Matrix{},
                        .norms_tokens = norms_tokens});
  });
  return problems;
}

// Returns x in fp32, after the norm over each token.
Tensor normalised_tokens(const Arguments& arguments, Program& program) {
  const Tensor& x = *arguments.inputs[kX];
  const Tensor heads = program.temporary(x.shape, Dtype::kFloat32);
  lower_rows({.statistic = RowStatistic::kNone}, {&x, &heads}, program);
  Tensor tokens = heads;
  tokens.shape.remove(x.rank() - 2);
  tokens.shape.back() = arguments.inputs[kNorm]->shape[0];
  tokens.strides = contiguous_strides(tokens.shape);
  const Rotation rotation = rotation_of(arguments, nullptr);
  lower_rows({.statistic = RowStatistic::kMeanSquare,
              .epsilon = rotation.epsilon,
              .weight_offset = rotation.weight_offset},
             {&tokens, &tokens, arguments.inputs[kNorm]}, program);
  return heads;
}

void lower(const Arguments& arguments, Program& program) {
  std::vector<RopeProblem> problems = problems_of(arguments, *arguments.inputs[kX], arguments.inputs[kNorm]);
  if (std::ranges::any_of(problems,
                          [&](const RopeProblem& each) { return each.norms_tokens && !program.fuses(each); }))
    problems = problems_of(arguments, normalised_tokens(arguments, program), nullptr);
  for (const RopeProblem& problem : problems) program.add(problem);
}

const Registered kRope({.name = "rope",
                        .inputs = kInputs,
                        .attributes = kAttributes,
                        .check = check,
                        .infer = infer,
                        .lower = lower});

}  // namespace rope

namespace cached {

enum Input : uint8_t {
  kQ,
  kK,
  kV,
  kCos,
  kSin,
  kPositions,
  kKeyCache,
  kValueCache,
  kSlots,
  kQueryNorm,
  kKeyNorm
};
constexpr InputSpec kInputs[] = {{.name = "q", .may_be_out = true},
                                 {.name = "k"},
                                 {.name = "v"},
                                 {.name = "cos", .optional = true},
                                 {.name = "sin", .optional = true},
                                 {.name = "positions", .kind = ArrayKind::kIndices, .optional = true},
                                 {.name = "k_cache", .written = true},
                                 {.name = "v_cache", .written = true},
                                 {.name = "slots", .kind = ArrayKind::kIndices},
                                 {.name = "q_norm", .optional = true},
                                 {.name = "k_norm", .optional = true}};

void check_rotation(const Arguments& arguments, int64_t tokens, int64_t head_dim) {
  const Tensor* cos = arguments.inputs[kCos];
  const Tensor* positions = arguments.inputs[kPositions];
  if ((cos == nullptr) != (arguments.inputs[kSin] == nullptr))
    fail(Failure::kInvalidValue, "only one of cos and sin is given");
  if (positions != nullptr) check_shape("positions", *positions, {tokens});
  if (cos == nullptr) return;
  check_tables(arguments, *cos, *arguments.inputs[kSin], head_dim);
  if (cos->rank() != 2 || (positions != nullptr ? cos->shape[0] == 0 && tokens > 0 : cos->shape[0] != tokens))
    fail(Failure::kInvalidValue, "cos has shape ", cos->shape, ", but must be a matrix with a row for each ",
         positions != nullptr ? "position" : "token");
}

void check(const Arguments& arguments) {
  const auto& inputs = arguments.inputs;
  for (const int which : {kQ, kK, kV}) {
    const Dims& shape = inputs[which]->shape;
    if (shape.size() != 3 || std::max(shape[1], shape[2]) > kLongestAxis)
      fail(Failure::kInvalidValue, kInputs[which].name, " has shape ", shape,
           ", but must be [tokens, heads, head_dim], with the last two at most 2^24");
  }
  const int64_t tokens = inputs[kQ]->shape[0];
  const int64_t head_dim = inputs[kQ]->shape[2];
  const int64_t kv_heads = inputs[kK]->shape[1];
  check_shape("k", *inputs[kK], {tokens, kv_heads, head_dim});
  check_shape("v", *inputs[kV], {tokens, kv_heads, inputs[kV]->shape[2]});
  const Tensor& cache = *inputs[kKeyCache];
  if (cache.rank() != 4 || cache.shape[2] != kv_heads || cache.shape[3] != head_dim)
    fail(Failure::kInvalidValue, "k_cache has shape ", cache.shape, ", but must be [pages, page_size, ",
         kv_heads, ", ", head_dim, "]");
  check_shape("v_cache", *inputs[kValueCache],
              {cache.shape[0], cache.shape[1], kv_heads, inputs[kV]->shape[2]});
  check_shape("slots", *inputs[kSlots], {tokens});
  check_rotation(arguments, tokens, head_dim);
  for (const int which : {kQueryNorm, kKeyNorm}) check_norm(kInputs[which].name, inputs[which], head_dim);
  checked_epsilon(arguments.real(kEpsilon));
}

ResultTypes infer(const Arguments& arguments) {
  const Tensor& q = *arguments.inputs[kQ];
  return {{sizes_of(q), q.dtype}};
}

Matrix heads_of(const Tensor& tensor) {
  Matrix matrix = matrix_of(tensor);
  matrix.batch_strides = {tensor.stride_from_end(tensor.rank() - 1),
                          tensor.rank() == 4 ? tensor.stride_from_end(2) : 0};
  return matrix;
}

RopeProblem problem_of(const Arguments& arguments) {
  const auto& inputs = arguments.inputs;
  const Tensor& cache = *inputs[kKeyCache];
  RopeProblem problem{.tokens = inputs[kQ]->shape[0],
                      .rotation = rotation_of(arguments, inputs[kCos]),
                      .slots = indices_of(*inputs[kSlots]),
                      .page_size = std::max<int64_t>(cache.shape[1], 1),
                      .slot_count = cache.shape[0] * cache.shape[1]};
  const Tensor* outs[] = {arguments.out(), &cache, inputs[kValueCache]};
  for (const int which : {kQ, kK, kV}) {
    const Tensor& x = *inputs[which];
    problem.arrays[which] = {static_cast<int>(x.shape[1]),
                             static_cast<int>(x.shape[2]),
                             which != kV,
                             which != kQ,
                             heads_of(x),
                             heads_of(*outs[which]),
                             which == kV ? Matrix{} : optional_matrix(inputs[kQueryNorm + which])};
  }
  if (problem.rotation.turned > 0) {
    const auto table = [](const Tensor& of) {
      return Matrix{of.data, of.dtype, 0, of.stride_from_end(0), {of.stride_from_end(1)}};
    };
    problem.cos = table(*inputs[kCos]);
    problem.sin = table(*inputs[kSin]);
    problem.table_length = inputs[kCos]->shape[0];
    if (inputs[kPositions] != nullptr) problem.positions = indices_of(*inputs[kPositions]);
  }
  return problem;
}

void lower(const Arguments& arguments, Program& program) {
  if (const RopeProblem problem = problem_of(arguments); problem.tokens > 0) program.add(problem);
}

const Registered kRopeAndCache({.name = "rope_and_cache",
                                .inputs = kInputs,
                                .attributes = kAttributes,
                                .check = check,
                                .infer = infer,
                                .lower = lower});

}  // namespace cached
}  // namespace

RopeProblem rope_and_cache_problem(const Arguments& arguments) { return cached::problem_of(arguments); }

}  // namespace ridgeline
