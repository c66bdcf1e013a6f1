// Random numbers: a slice of a key's stream, in out's shape and type. The key and the slice's start are
// numbers, or arrays on out's device.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "dispatch/c_fields.h"
#include "dispatch/program.h"
#include "ops/axes.h"
#include "ops/random/keys.h"

namespace ridgeline {
namespace {

enum Input : uint8_t { kKey, kOffset };
constexpr InputSpec kKeyInput{.name = "key", .kind = ArrayKind::kKey, .optional = true, .may_be_out = true};
constexpr InputSpec kInputs[] = {kKeyInput, {.name = "start", .kind = ArrayKind::kCounter, .optional = true}};
constexpr InputSpec kFoldInputs[] = {kKeyInput,
                                     {.name = "data", .kind = ArrayKind::kCounter, .optional = true}};

// Every operation's attributes begin with these. A total of 0 means that the stream ends with the slice.
enum Attribute : uint8_t { kImpl, kKeyWords, kFirst, kTotal, kOwn };
template <class... Own>
constexpr std::array<AttributeSpec, kOwn + sizeof...(Own)> attributes_with(Own... own) {
  return {AttributeSpec::choice("impl", kGenerators), AttributeSpec::integers("key_words"),
          AttributeSpec::integer("first"), AttributeSpec::integer("total"), own...};
}
constexpr auto kAttributes = attributes_with();
constexpr auto kUniformAttributes =
    attributes_with(AttributeSpec::real("minval"), AttributeSpec::real("maxval"));
constexpr auto kNormalAttributes = attributes_with(AttributeSpec::integer("in_float32"));
constexpr auto kNormalSumAttributes =
    attributes_with(AttributeSpec::integer("in_float32"), AttributeSpec::integer("count"));
constexpr auto kBernoulliAttributes = attributes_with(AttributeSpec::real("p"));

template <ArrayKind kKind>
constexpr ResultSpec kResults[] = {{.kind = kKind, .required = true}};

// The sum of two indices below this is far from overflowing.
constexpr int64_t kLongestStream = int64_t{1} << 53;

int64_t whole_number(std::string_view name, auto value) {
  if (value < 0 || value >= kLongestStream)
    fail(Failure::kInvalidValue, name, " is ", value, ", but must be a whole number from 0 to 2^53 - 1");
  return static_cast<int64_t>(value);
}

int64_t count_of(const Tensor& out) {
  double count = 1;
  for (const int64_t size : out.shape) count *= static_cast<double>(size);
  return whole_number("the number of elements", count);
}

// Checks everything but the result's dtype.
Stream stream_of(const Arguments& arguments, Distribution distribution, int64_t count) {
  const Tensor* key = arguments.inputs[kKey];
  const Tensor* offset = arguments.inputs[kOffset];
  check_single_key(key);
  if (offset != nullptr && count_of(*offset) != 1) {
    fail(Failure::kInvalidValue, distribution == Distribution::kKeys ? "data" : "start", " has shape ",
         offset->shape, ", but must be one number");
  }
  const Dtype dtype = arguments.out()->dtype;
  Stream stream{.recipe = {arguments.choice<Generator>(kImpl), distribution, dtype, dtype},
                .offset_is_unsigned = offset != nullptr && offset->dtype == Dtype::kUint32,
                .key = key_words_of(arguments, kKeyWords),
                .key_array = words_of(key),
                .offset = words_of(offset),
                .start = whole_number("start", arguments.integer(kFirst)),
                .total = whole_number("total", arguments.integer(kTotal))};
  if (stream.total > 0 && stream.start + count > stream.total) {
    fail(Failure::kInvalidValue, "total is ", stream.total, ", but the slice has ", count, " elements from ",
         stream.start);
  }
  return stream;
}

Stream sized_stream(const Arguments& arguments, Distribution distribution, int64_t count) {
  Stream stream = stream_of(arguments, distribution, count);
  if (stream.recipe.generator != Generator::kThreefryLegacy || stream.total > 0) return stream;
  if (stream.start > 0 || arguments.inputs[kOffset] != nullptr)
    fail(Failure::kInvalidValue, "total is missing, but a slice of a 'threefry_legacy' stream depends on it");
  stream.total = count;
  return stream;
}

Stream filling(const Arguments& arguments, Distribution distribution) {
  return sized_stream(arguments, distribution, count_of(*arguments.out()));
}

Stream bits(const Arguments& arguments) { return filling(arguments, Distribution::kBits); }

Stream as_keys(const Arguments& arguments, Stream stream) {
  if (arguments.out()->size_from_end(0) != 2)
    fail(Failure::kInvalidValue, "out has shape ", arguments.out()->shape,
         ", but keys have a last axis of 2");
  stream.recipe.sampled = stream.recipe.stored = Dtype::kUint32;
  return stream;
}

Stream split(const Arguments& arguments) {
  return as_keys(arguments, filling(arguments, Distribution::kKeys));
}

// In both of Threefry's layouts, the new key is child number `data` of a partitionable split.
Stream fold_in(const Arguments& arguments) {
  if (arguments.out()->shape != Dims{2})
    fail(Failure::kInvalidValue, "out has shape ", arguments.out()->shape,
         ", but must be one key, of shape [2]");
  Stream stream = stream_of(arguments, Distribution::kKeys, 2);
  if (stream.recipe.generator == Generator::kThreefryLegacy) stream.recipe.generator = Generator::kThreefry;
  stream.start *= 2;
  return as_keys(arguments, stream);
}

double rounded(double value, Dtype dtype) {
  return dtype == Dtype::kFloat64 ? value : upcast(round_to(static_cast<float>(value), dtype), dtype);
}

Stream uniform(const Arguments& arguments) {
  Stream stream = filling(arguments, Distribution::kUniform);
  const Dtype dtype = stream.recipe.sampled;
  const double minval = arguments.real(kOwn);
  const double maxval = arguments.real(kOwn + 1);
  stream.low = rounded(minval, dtype);
  stream.span = rounded(rounded(maxval, dtype) - stream.low, dtype);
  if (!std::isfinite(stream.span) || minval > maxval) {
    fail(Failure::kInvalidValue, "minval is ", minval, " and maxval is ", maxval,
         ", but they must be in order, and their difference finite in ", name_of(dtype));
  }
  return stream;
}

// A negative `in_float32` asks for JAX's coarse 16-bit normals. Philox does not match JAX anyway, so it
// always samples them in float32.
Stream normals(const Arguments& arguments, int64_t count) {
  Stream stream = sized_stream(arguments, Distribution::kNormal, count);
  Recipe& recipe = stream.recipe;
  const int64_t in_float32 = arguments.integer(kOwn);
  if (recipe.stored == Dtype::kFloat64) {
    if (in_float32 > 0)
      fail(Failure::kInvalidValue, "draw_dtype is float32, but must not be narrower than float64");
  } else if (in_float32 >= 0 || recipe.generator == Generator::kPhilox) {
    recipe.sampled = Dtype::kFloat32;
  }
  return stream;
}

Stream normal(const Arguments& arguments) { return normals(arguments, count_of(*arguments.out())); }

int64_t summed_count(const Arguments& arguments) {
  return whole_number("the number of elements", arguments.integer(kOwn + 1));
}

Stream normal_sum(const Arguments& arguments) {
  if (arguments.out()->rank() > 0)
    fail(Failure::kInvalidValue, "out has shape ", arguments.out()->shape, ", but the result has shape []");
  return normals(arguments, summed_count(arguments));
}

Stream bernoulli(const Arguments& arguments) {
  Stream stream = filling(arguments, Distribution::kBernoulli);
  stream.recipe.sampled = Dtype::kFloat32;
  stream.low = arguments.real(kOwn);
  if (!(stream.low >= 0 && stream.low <= 1))
    fail(Failure::kInvalidValue, "p is ", stream.low, ", but must be from 0 to 1");
  return stream;
}

using StreamOf = Stream (*)(const Arguments&);

template <StreamOf kStream>
void check(const Arguments& arguments) {
  kStream(arguments);
}

ResultTypes infer(const Arguments& arguments) {
  return {{sizes_of(*arguments.out()), arguments.out()->dtype}};
}

// rl_random_stream serves every operation here. Only the normals read its `in_float32`.
template <StreamOf kStream>
void adapt_c_fields(CFields& fields) {
  fields.rename("generator", "impl");
  fields.rename("key", "key_words");
  fields.rename("key_array", "key");
  fields.rename("start", "first");
  fields.rename("start_array", kStream == fold_in ? "data" : "start");
  if (kStream != normal && kStream != normal_sum) fields.take<int64_t>("in_float32");
}

template <StreamOf kStream>
void lower(const Arguments& arguments, Program& program) {
  const Tensor& out = *arguments.out();
  const Stream whole = kStream(arguments);
  Axes<2> axes;  // Each axis has a stride in out, and a stride in the stream.
  int64_t index_stride = 1;
  for (int axis = out.rank() - 1; axis >= 0; index_stride *= out.shape[axis--])
    axes.add({out.shape[axis], {out.strides[axis] * size_of(out.dtype), index_stride}});
  const Axis<2> row = axes.take_best([](const Axis<2>& axis) { return axis.strides[1] == 1 ? 1 : 0; });
  axes.for_each_batch([&](const Batch<2>& batch) {
    Stream stream = whole;
    stream.start += batch.offsets[1];
    program.add(RandomProblem{.stream = stream,
                              .length = row.size,
                              .rows = batch.sizes(),
                              .index_strides = {batch.outer.strides[1], batch.inner.strides[1]},
                              .out = out.data + batch.offsets[0],
                              .step = row.strides[0],
                              .row_steps = {batch.outer.strides[0], batch.inner.strides[0]}});
  });
}

void lower_sum(const Arguments& arguments, Program& program) {
  program.add(RandomSumProblem{normal_sum(arguments), summed_count(arguments), arguments.out()->data});
}

template <StreamOf kStream, ArrayKind kOutKind>
consteval Operation sampling(std::string_view name, std::span<const AttributeSpec> attributes) noexcept {
  return {.name = name,
          .inputs = kStream == fold_in ? kFoldInputs : kInputs,
          .attributes = attributes,
          .results = kResults<kOutKind>,
          .check = check<kStream>,
          .infer = infer,
          .lower = kStream == normal_sum ? lower_sum : lower<kStream>,
          .adapt_c_fields = adapt_c_fields<kStream>};
}

const Registered kSplit(sampling<split, ArrayKind::kKey>("split", kAttributes));
const Registered kFoldIn(sampling<fold_in, ArrayKind::kKey>("fold_in", kAttributes));
const Registered kBits(sampling<bits, ArrayKind::kUnsigned>("bits", kAttributes));
const Registered kUniform(sampling<uniform, ArrayKind::kReal>("uniform", kUniformAttributes));
const Registered kNormal(sampling<normal, ArrayKind::kReal>("normal", kNormalAttributes));
const Registered kBernoulli(sampling<bernoulli, ArrayKind::kBool>("bernoulli", kBernoulliAttributes));
const Registered kNormalSum(sampling<normal_sum, ArrayKind::kReal>("normal_sum", kNormalSumAttributes));

}  // namespace
}  // namespace ridgeline
