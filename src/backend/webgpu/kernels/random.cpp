// Random numbers, and sums of normals.
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/launch/dispatch.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/random/problem.h"

namespace ridgeline::webgpu {
namespace {

constexpr int64_t kLegacyBlockWords = 0xffffffff;
constexpr int64_t kSumWorkgroups = 1024;
// A dispatch that runs for seconds would trip the system's watchdog.
constexpr int64_t kMostTermsAtOnce = int64_t{1} << 28;

// The random bits that make one sample.
int width_of(const Recipe& recipe) {
  return recipe.sampled == Dtype::kBfloat16 ? 8 : 8 * Recipe{.stored = recipe.sampled}.bytes();
}

Dispatch& add_halves(Dispatch& dispatch, const char* low, const char* high, int64_t value) {
  const WordPair halves = high_and_low(value);
  return dispatch.word(low, halves.second).word(high, halves.first);
}

Dispatch& add_stream(Dispatch& dispatch, const Stream& stream, int64_t skipped) {
  const auto [generator, distribution, sampled, stored] = stream.recipe;
  const int64_t legacy_words = ceil_div(stream.total * width_of(stream.recipe), 32);
  add_halves(dispatch, "total_low", "total_high", stream.total);
  return add_halves(dispatch, "start_low", "start_high", stream.start + skipped)
      .constant("LEGACY", generator == Generator::kThreefryLegacy ? 1 : 0)
      .constant("PHILOX", generator == Generator::kPhilox ? 1 : 0)
      .constant("WIDTH", width_of(stream.recipe))
      .constant("DERIVES_KEYS", distribution == Distribution::kKeys ? 1 : 0)
      .constant("REAL", distribution >= Distribution::kUniform ? 1 : 0)
      .constant("NORMAL", distribution == Distribution::kNormal ? 1 : 0)
      .constant("BERNOULLI", distribution == Distribution::kBernoulli ? 1 : 0)
      .word("key0", stream.key.first)
      .word("key1", stream.key.second)
      .word("whole_blocks", static_cast<uint32_t>(legacy_words / kLegacyBlockWords))
      .word("last_block_words", static_cast<uint32_t>(legacy_words % kLegacyBlockWords))
      .integer("offset_is_unsigned", stream.offset_is_unsigned ? 1 : 0)
      .real("low", static_cast<float>(stream.low))
      .real("span", static_cast<float>(stream.span))
      .array(View::of("key", stream.key_array, 1, 2))
      .array(View::of("offset", stream.offset, 1, 1));
}

void sample(Recorder& recorder, const RandomProblem& problem) {
  const Stream& stream = problem.stream;
  const int bytes = stream.recipe.bytes();
  const View whole{
      "out",
      problem.out,
      stream.recipe.stored,
      {problem.rows.outer, problem.rows.inner, 1, problem.length},
      {problem.row_steps.outer / bytes, problem.row_steps.inner / bytes, 0, problem.step / bytes}};
  for_each_part(recorder, {whole.writing().split({0, 1, -1, 3})}, [&](const Part& part) {
    const auto [outer, inner, unused, length] = part.views[0].sizes;
    const int64_t skipped = problem.first_index({part.first[0], part.first[1]}) + part.first[3];
    // Whether every row starts at a multiple of 4 in the stream, so that a thread's elements are a vector.
    const bool aligned = !stream.offset.present() && (stream.start + skipped) % 4 == 0 &&
                         problem.index_strides.outer % 4 == 0 && problem.index_strides.inner % 4 == 0;
    const int64_t row_items = ceil_div(length + (aligned ? 0 : 3), 4);
    Dispatch dispatch(recorder, {"random", "random_bits", "random_reals"});
    add_halves(dispatch, "outer_low", "outer_high", problem.index_strides.outer);
    add_halves(dispatch, "inner_low", "inner_high", problem.index_strides.inner);
    add_stream(dispatch, stream, skipped)
        .constant("ALIGNED", aligned ? 1 : 0)
        .array(part.views[0].along(aligned ? 3 : -1))
        .integer("inner", inner)
        .integer("length", length)
        .integer("row_items", row_items)
        .run_items(outer * inner * row_items);
  });
}

void sum_normals(Recorder& recorder, const RandomSumProblem& problem) {
  const int64_t workgroups = std::clamp<int64_t>(ceil_div(problem.length, 4 * kThreads), 1, kSumWorkgroups);
  const View partial = recorder.temporary("partial", Dtype::kInt64, {1, 1, 1, workgroups});
  const auto launch = [&](int64_t first, bool finishes) {
    Dispatch dispatch(recorder, {"random_sum", "random_bits", "random_reals"});
    add_stream(dispatch, problem.stream, first)
        .array(partial.writing())
        .array(View{"out", problem.out, problem.stream.recipe.stored}.writing())
        .integer("length", std::min(kMostTermsAtOnce, problem.length - first))
        .integer("partials", workgroups)
        .integer("continues", first > 0 ? 1 : 0)
        .integer("finishes", finishes ? 1 : 0)
        .run(finishes ? 1 : workgroups);
  };
  for (int64_t first = 0; first == 0 || first < problem.length; first += kMostTermsAtOnce)
    launch(first, false);
  launch(0, true);
}

const Registration<RandomProblem> kRandom({sample});
const Registration<RandomSumProblem> kRandomSum({sum_normals});

}  // namespace
}  // namespace ridgeline::webgpu
