// sample: draws a token from each row of logits, under a temperature, top-k, top-p and min-p.
#include <utility>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "dispatch/program.h"
#include "ops/axes.h"
#include "ops/gemm/lowering.h"
#include "ops/random/keys.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kLogits, kKey, kTemperatures, kTopKs, kTopPs, kMinPs };
constexpr InputSpec kInputs[] = {{.name = "logits"},
                                 {.name = "key", .kind = ArrayKind::kKey, .optional = true},
                                 {.name = "temperatures", .optional = true},
                                 {.name = "top_ks", .kind = ArrayKind::kIndices, .optional = true},
                                 {.name = "top_ps", .optional = true},
                                 {.name = "min_ps", .optional = true}};

enum Attribute : uint8_t { kImpl, kKeyWords, kTemperature, kTopK, kTopP, kMinP };
constexpr AttributeSpec kAttributes[] = {AttributeSpec::choice("impl", kGenerators),
                                         AttributeSpec::integers("key_words"),
                                         AttributeSpec::real("temperature"),
                                         AttributeSpec::integer("top_k"),
                                         AttributeSpec::real("top_p"),
                                         AttributeSpec::real("min_p")};

constexpr ResultSpec kResults[] = {{.kind = ArrayKind::kIndices}};

constexpr int64_t kLargestVocabulary = 1 << 30;

void check(const Arguments& arguments) {
  const Tensor& logits = *arguments.inputs[kLogits];
  if (logits.rank() == 0 || logits.shape.back() == 0 || logits.shape.back() > kLargestVocabulary)
    fail(Failure::kInvalidValue, "logits has shape ", logits.shape,
         ", but must be [..., vocabulary], with 1 to 2^30 tokens");
  check_single_key(arguments.inputs[kKey]);
  for (int which = kTemperatures; which <= kMinPs; ++which) {
    if (const Tensor* settings = arguments.inputs[which])
      check_broadcasts_to(kAttributes[which].name, *settings, as_dims(sizes_of(logits, 1)));
  }
  if (!(arguments.real(kTemperature) >= 0))
    fail(Failure::kInvalidValue, "temperature is ", arguments.real(kTemperature), ", but must be 0 or more");
  if (arguments.integer(kTopK) < -1)
    fail(Failure::kInvalidValue, "top_k is ", arguments.integer(kTopK),
         ", but must be positive, or 0 or -1 for no limit");
  for (const int which : {kTopP, kMinP}) {
    if (!(arguments.real(which) >= 0 && arguments.real(which) <= 1))
      fail(Failure::kInvalidValue, kAttributes[which].name, " is ", arguments.real(which),
           ", but must be from 0 to 1");
  }
}

ResultTypes infer(const Arguments& arguments) {
  return {{sizes_of(*arguments.inputs[kLogits], 1), Dtype::kInt32}};
}

void lower(const Arguments& arguments, Program& program) {
  // The arrays are the inputs, with the result in the key's place, and then the rows' numbers.
  enum : uint8_t { kOut = kKey, kNumbers = kMinPs + 1, kArrays };
  const auto tensor = [&](int array) { return array == kOut ? arguments.out() : arguments.inputs[array]; };
  const auto real = [&](int which) { return static_cast<float>(arguments.real(which)); };
  const Tensor& logits = *tensor(kLogits);
  Axes<kArrays> axes;
  int64_t inner_rows = 1;
  for (int from_end = 0; from_end < tensor(kOut)->rank(); ++from_end) {
    Axis<kArrays> axis{tensor(kOut)->size_from_end(from_end), {logits.stride_from_end(from_end + 1)}};
    for (int array = kOut; array < kNumbers; ++array)
      axis.strides[array] = tensor(array) != nullptr ? tensor(array)->stride_from_end(from_end) : 0;
    axis.strides[kNumbers] = std::exchange(inner_rows, inner_rows * axis.size);
    axes.add(axis);
  }
  const Axis<kArrays> rows = axes.take_longest();
  axes.for_each_index([&](const auto& offsets) {
    const auto matrix = [&](int array) {
      const Tensor* of = tensor(array);
      return of == nullptr ? Matrix{}
                           : Matrix{of->data + offsets[array] * size_of(of->dtype), of->dtype,
                                    rows.strides[array], of->stride_from_end(0)};
    };
    const Matrix top_k = matrix(kTopKs);
    program.add(SampleProblem{
        .rows = rows.size,
        .vocabulary = static_cast<int>(logits.shape.back()),
        .first_row = offsets[kNumbers],
        .row_step = rows.strides[kNumbers],
        .stream = {.recipe = {arguments.choice<Generator>(kImpl)},
                   .key = key_words_of(arguments, kKeyWords),
                   .key_array = words_of(arguments.inputs[kKey])},
        .rules = {real(kTemperature), arguments.integer(kTopK), real(kTopP), real(kMinP)},
        .logits = matrix(kLogits),
        .out = matrix(kOut),
        .temperature = matrix(kTemperatures),
        .top_k = {top_k.data, 0, top_k.row_stride * size_of(top_k.dtype), top_k.dtype == Dtype::kInt64},
        .top_p = matrix(kTopPs),
        .min_p = matrix(kMinPs)});
  });
}

// C always gives the key as an array.
void adapt_c_fields(CFields& fields) {
  fields.rename("generator", "impl");
  fields.add("key_words", Integers{0, 0});
}

const Registered kSample({.name = "sample",
                          .inputs = kInputs,
                          .attributes = kAttributes,
                          .results = kResults,
                          .check = check,
                          .infer = infer,
                          .lower = lower,
                          .adapt_c_fields = adapt_c_fields});

}  // namespace
}  // namespace ridgeline
