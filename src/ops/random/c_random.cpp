// The C ABI's entries for random numbers and sums.
#include "dispatch/c_call.h"

namespace ridgeline {
namespace {

constexpr size_t kFirstStreamSize = offsetof(rl_random_stream, in_float32) + sizeof(int32_t);

double number(int64_t value) { return static_cast<double>(value); }

// `own(stream)` gives the two attributes that follow those of every operation.
template <class Own>
rl_status call_drawing(const Operation& operation, const Request& request, const DLTensor* out,
                       const rl_random_stream* given, Own&& own) {
  return guarded(operation, [&] {
    if (given == nullptr) fail(Failure::kInvalidType, "stream is missing");
    const rl_random_stream stream = read_versioned("stream", given, kFirstStreamSize);
    const std::array<double, 2> last = own(stream);
    execute(operation, request, {out}, {{stream.key_array}, {stream.start_array}},
            {{{.choice = stream.generator},
              {number(stream.key[0])},
              {number(stream.key[1])},
              {number(stream.start)},
              {number(stream.total)},
              {last[0]},
              {last[1]}}});
  });
}

auto numbers(double first = 0, double second = 0) {
  return [=](const rl_random_stream& /*stream*/) { return std::array{first, second}; };
}

auto precision_and(int64_t count) {
  return [=](const rl_random_stream& stream) { return std::array{number(stream.in_float32), number(count)}; };
}

rl_status call_sum(const Request& request, const DLTensor* out, const DLTensor* x, int32_t axis) {
  return guarded(kSum, [&] {
    execute(kSum, request, {out}, {{x}}, {{{axis == RL_EVERY_AXIS ? 1.0 : 0.0}, {number(axis)}}});
  });
}

}  // namespace
}  // namespace ridgeline

rl_status rl_random_split(const rl_context* context, const DLTensor* out, const rl_random_stream* stream) {
  return call_drawing(ridgeline::kSplit, {context}, out, stream, ridgeline::numbers());
}

rl_status rl_random_fold_in(const rl_context* context, const DLTensor* out, const rl_random_stream* stream) {
  return call_drawing(ridgeline::kFoldIn, {context}, out, stream, ridgeline::numbers());
}

rl_status rl_random_bits(const rl_context* context, const DLTensor* out, const rl_random_stream* stream) {
  return call_drawing(ridgeline::kBits, {context}, out, stream, ridgeline::numbers());
}

rl_status rl_random_uniform(const rl_context* context, const DLTensor* out, const rl_random_stream* stream,
                            double minval, double maxval) {
  return call_drawing(ridgeline::kUniform, {context}, out, stream, ridgeline::numbers(minval, maxval));
}

rl_status rl_random_normal(const rl_context* context, const DLTensor* out, const rl_random_stream* stream) {
  return call_drawing(ridgeline::kNormal, {context}, out, stream, ridgeline::precision_and(0));
}

rl_status rl_random_bernoulli(const rl_context* context, const DLTensor* out, const rl_random_stream* stream,
                              double p) {
  return call_drawing(ridgeline::kBernoulli, {context}, out, stream, ridgeline::numbers(p));
}

rl_status rl_random_normal_sum(const rl_context* context, const DLTensor* out, const rl_random_stream* stream,
                               int64_t count) {
  return call_drawing(ridgeline::kNormalSum, {context}, out, stream, ridgeline::precision_and(count));
}

rl_status rl_random_normal_sum_workspace_size(const rl_context* context, const DLTensor* out,
                                              const rl_random_stream* stream, int64_t count, size_t* size) {
  return call_drawing(ridgeline::kNormalSum, {context, false, size}, out, stream,
                      ridgeline::precision_and(count));
}

rl_status rl_sum(const rl_context* context, const DLTensor* out, const DLTensor* x, int32_t axis) {
  return ridgeline::call_sum({context}, out, x, axis);
}

rl_status rl_sum_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                int32_t axis, size_t* size) {
  return ridgeline::call_sum({context, false, size}, out, x, axis);
}
