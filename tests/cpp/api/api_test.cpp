// The C ABI and the C++ API, on the CPU.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <string>
#include <thread>

#include "array.h"
#include "ridgeline/ridgeline.hpp"

namespace {

using Values = std::vector<float>;

class Api : public testing::Test {
 protected:
  void expect_failure(rl_status status, rl_status expected, const std::string& text) const {
    EXPECT_EQ(status, expected);
    EXPECT_NE(std::string(rl_last_error()).find(text), std::string::npos) << rl_last_error();
    EXPECT_EQ(result, Values(4, -1));
  }

  Values left{1, 2, 3, 4};
  Values right{5, 6, 7, 8};
  Values result = Values(4, -1);
  Array a{left.data(), {2, 2}};
  Array b{right.data(), {2, 2}};
  Array out{result.data(), {2, 2}};
  ridgeline::Context context;
};

TEST_F(Api, TakesCupysStrideOfAReversedView) {
  std::vector<int64_t> strides{(int64_t{1} << 62) - 2, (int64_t{1} << 62) - 1};
  out.data = &result.back();
  out.strides = strides.data();
  ridgeline::matmul(context, out, a, b);
  EXPECT_EQ(result, (Values{50, 43, 22, 19}));
  a.data = result.data();
  EXPECT_THROW(ridgeline::matmul(context, out, a, b), ridgeline::Error);
}

TEST_F(Api, RefusesStridesThatReachBeyondAnyMemory) {
  std::vector<int64_t> strides{int64_t{1} << 60, 1};
  a.strides = strides.data();
  expect_failure(rl_matmul(&context, &out, &a, &b, nullptr), RL_INVALID_VALUE, "beyond any memory");
}

TEST_F(Api, RunsEachOperation) {
  ridgeline::matmul(context, out, a, b);
  EXPECT_EQ(result, (Values{19, 22, 43, 50}));
  ridgeline::addmm(context, out, out, a, b, 2, -1);
  EXPECT_EQ(result, (Values{19, 22, 43, 50}));
  ridgeline::fill(context, out, 0.5);
  ridgeline::LinearOptions options;
  options.residual = &out;
  ridgeline::linear(context, out, a, b, options);
  EXPECT_EQ(result, (Values{17.5, 23.5, 39.5, 53.5}));
  EXPECT_EQ(ridgeline::linear_workspace_size(context, out, a, b) +
                ridgeline::matmul_workspace_size(context, out, a, b) +
                ridgeline::addmm_workspace_size(context, out, out, a, b),
            0U);
}

TEST_F(Api, GroupsAndExperts) {
  Values weights{1, 0, 0, 1, 0, 2, 2, 0};
  const Array weight{weights.data(), {2, 2, 2}};
  std::vector<int64_t> bounds{0, 3, 2};
  const Array offsets{bounds.data(), {3}, {kDLInt, 64, 1}};
  expect_failure(rl_grouped_linear(&context, &out, &a, &weight, &offsets, nullptr), RL_INVALID_VALUE,
                 "grouped_linear: offsets[1] is 3, but must be from 0 to 2");
  bounds[1] = 1;
  EXPECT_EQ(ridgeline::grouped_linear_workspace_size(context, out, a, weight, offsets), 0U);
  ridgeline::grouped_linear(context, out, a, weight, offsets);
  EXPECT_EQ(result, (Values{1, 2, 8, 6}));

  std::vector<int32_t> choices{1, -1, 0, 1};
  const Array ids{choices.data(), {2, 2}, {kDLInt, 32, 1}};
  ridgeline::MoeOptions options;
  options.b_down = &a;
  options.residual = &out;
  std::vector<std::byte> workspace(
      ridgeline::moe_workspace_size(context, out, a, weight, weight, ids, b, options));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::moe(context, out, a, weight, weight, ids, b, options);
  EXPECT_EQ(result, (Values{1 + 5 * 7, 2 + 5 * 12, 8 + 7 * 4 + 8 * 15, 6 + 7 * 6 + 8 * 20}));
}

TEST_F(Api, GateParametersArriveInOrder) {
  ridgeline::LinearOptions options;
  options.activation = RL_ACTIVATION_CLAMPED_SWIGLU;
  options.gate_layout = RL_GATE_SECOND;
  options.swiglu_alpha = 0;  // The sigmoid is then a half.
  options.swiglu_limit = 20;
  options.swiglu_up_offset = 3;
  ridgeline::linear(context, Array(result.data(), {2, 1}), a, b, options);
  EXPECT_EQ(result, (Values{10 * (17 + 3), 10 * (20 + 3), -1, -1}));
}

TEST_F(Api, QuantizesAndMultiplies) {
  // Each row's largest magnitude is 448 times a power of two, so nothing is rounded.
  left = {7, 2, -3.5, 1};
  std::vector<uint8_t> codes(4);
  Values scale_values(2);
  const Array data(codes.data(), {2, 2}, {kDLFloat8_e4m3fn, 8, 1});
  const Array scales(scale_values.data(), {2});
  ridgeline::Quantization per_row;
  per_row.format = RL_FORMAT_FP8_E4M3;
  per_row.scales = &scales;
  per_row.block_rows = 1;
  per_row.block_columns = -1;
  EXPECT_EQ(ridgeline::quantize_workspace_size(context, data, per_row, a), 0U);
  ridgeline::quantize(context, data, per_row, a);
  EXPECT_EQ(scale_values, (Values{1.0F / 64, 1.0F / 128}));
  ridgeline::dequantize(context, out, data, per_row);
  EXPECT_EQ(result, left);

  ridgeline::MatmulOptions options;
  options.a_quantization = &per_row;
  ridgeline::matmul(context, out, data, b, options);
  EXPECT_EQ(result, (Values{49, 58, -10.5, -13}));

  ridgeline::LinearOptions linear;
  linear.weight_quantization = &per_row;
  linear.quantize_input = RL_FORMAT_FP8_E5M2;
  EXPECT_EQ(rl_linear(&context, &out, &a, &data, &linear), RL_INVALID_VALUE) << "there is no workspace";
  std::vector<std::byte> workspace(ridgeline::linear_workspace_size(context, out, a, data, linear));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::linear(context, out, a, data, linear);
  EXPECT_EQ(result, (Values{53, -22.5, -22.5, 13.25}));
}

TEST_F(Api, HonoursByteOffsetsAndNegativeStrides) {
  std::vector<int64_t> reversed{-2, -1};
  a.strides = reversed.data();
  a.byte_offset = 3 * sizeof(float);
  ridgeline::matmul(context, out, a, b);
  EXPECT_EQ(result, (Values{41, 48, 17, 20}));
}

// With a scale of 0, a query gets the mean of the values that it sees.
TEST_F(Api, Attention) {
  Values log_sums(2);
  const Array lse{log_sums.data(), {2}};
  ridgeline::AttentionOptions options;
  options.softcap = -1;
  expect_failure(rl_attention(&context, &out, &a, &a, &b, nullptr, &options), RL_INVALID_VALUE,
                 "softcap is -1");
  options.softcap = 0;
  options.has_scale = 1;
  options.is_causal = 1;
  options.lse = &lse;
  EXPECT_EQ(ridgeline::attention_workspace_size(context, out, a, a, b, nullptr, options), 0U);
  ridgeline::attention(context, out, a, a, b, nullptr, options);
  EXPECT_EQ(result, (Values{5, 6, 6, 7}));
  EXPECT_FLOAT_EQ(log_sums[1], std::numbers::ln2_v<float>);
  options.has_window = 1;
  ridgeline::attention(context, out, a, a, b, nullptr, options);
  EXPECT_EQ(result, right);
}

TEST_F(Api, MergesAttention) {
  Values log_sums{0, 0, 0, -INFINITY, 0, 0};
  const Array lse{&log_sums[4], {2}};
  ridgeline::merge_attention(context, out, lse, a, Array{log_sums.data(), {2}}, b, Array{&log_sums[2], {2}});
  EXPECT_EQ(result, (Values{3, 4, 3, 4}));
  EXPECT_FLOAT_EQ(log_sums[4], std::numbers::ln2_v<float>);
}

TEST_F(Api, RotatesAndCaches) {
  float zero = 0;
  float one = 1;
  const Array cos{&zero, {1, 1}};
  const Array sin{&one, {1, 1}};
  ridgeline::rope(context, out, a, cos, sin);
  EXPECT_EQ(result, (Values{-2, 1, -4, 3}));

  int32_t first = 0;
  const Array index{&first, {1}, {kDLInt, 32, 1}};
  Values caches(4);
  ridgeline::rope_and_cache(context, Array{result.data(), {1, 2, 2}}, Array{right.data(), {1, 2, 2}},
                            Array{left.data(), {1, 1, 2}}, Array{&left[2], {1, 1, 2}}, cos, sin, index,
                            Array{caches.data(), {1, 1, 1, 2}}, Array{&caches[2], {1, 1, 1, 2}}, index);
  EXPECT_EQ(result, (Values{-6, 5, -8, 7}));
  EXPECT_EQ(caches, (Values{-2, 1, 3, 4}));
}

TEST_F(Api, DecodesRoutesIntoExpertsAndConvolvesVideos) {
  std::vector<std::byte> workspace(1 << 12);
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  constexpr DLDataType kIndex{kDLInt, 32, 1};
  std::vector<int32_t> indices{0, 1};
  Values caches(4);
  const Array head{left.data(), {1, 1, 2}};
  ridgeline::attention_decode(context, Array{result.data(), {1, 1, 2}}, head, head,
                              Array{right.data(), {1, 1, 2}}, Array{caches.data(), {1, 1, 1, 2}},
                              Array{&caches[2], {1, 1, 1, 2}}, Array{indices.data(), {1, 1}, kIndex},
                              Array{&indices[1], {1}, kIndex});
  EXPECT_EQ(caches, (Values{1, 2, 5, 6}));
  EXPECT_FLOAT_EQ(result[1], 6);

  const Array experts{right.data(), {2, 1, 1}};
  ridgeline::RoutedMoeOptions routing;
  routing.renormalize = 1;
  ridgeline::routed_moe(context, Array{result.data(), {1, 1}}, Array{&left[1], {1, 1}}, experts, experts,
                        Array{left.data(), {1, 2}}, 1, routing);
  EXPECT_FLOAT_EQ(result[0], 2 * 6 * 6);

  ridgeline::Conv3dOptions causal;
  causal.padding[0] = 1;
  ridgeline::conv3d(context, Array{result.data(), {1, 4, 1, 1}}, Array{left.data(), {1, 4, 1, 1}},
                    Array{right.data(), {1, 1, 2, 1, 1}}, causal);
  EXPECT_EQ(result, (Values{6, 17, 28, 39}));
}

TEST_F(Api, RoutesAndSamples) {
  constexpr DLDataType kIndex{kDLInt, 32, 1};
  std::vector<int32_t> ids(4);
  ridgeline::route(context, Array{ids.data(), {2, 2}, kIndex}, out, a, 2);
  EXPECT_EQ(ids, (std::vector{1, 0, 1, 0}));
  EXPECT_FLOAT_EQ(result[0], 1 / (1 + std::exp(-1.0F)));

  const Array token{ids.data(), {}, kIndex};
  const Array logits{left.data(), {4}};
  const Array key{&ids[2], {2}, kIndex};
  EXPECT_EQ(ridgeline::sample_workspace_size(context, token, logits, key, 1, 1, 1, 0), 0U);
  ridgeline::sample(context, token, logits, key, 1, 1, 1, 0);
  EXPECT_EQ(ids[0], 3);
}

TEST_F(Api, NormalisesBeforeALinearLayer) {
  Values rows{2, 2, -4, 4};
  const Array x{rows.data(), {2, 2}};
  const Array norm{left.data(), {2}};
  std::vector<std::byte> workspace(ridgeline::rms_norm_linear_workspace_size(context, out, x, norm, b, 0, 1));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::rms_norm_linear(context, out, x, norm, b, 0, 1);
  EXPECT_EQ(result, (Values{28, 38, 8, 10}));
}

TEST_F(Api, IndexerLogitsAndAnFp8Cache) {
  constexpr DLDataType kIndex{kDLInt, 32, 1};
  constexpr DLDataType kByte{kDLUInt, 8, 1};
  std::vector<int32_t> numbers{0, 0, 1, 2};
  std::vector<uint8_t> codes{0x38, 0x38, 0x40, 0x38};  // 1, 1, 2 and 1 in E4M3.
  Values ones{1, 1};
  float two = 2;
  const Array scale{&two, {}};
  const rl_quantization fp8{.struct_size = sizeof(rl_quantization),
                            .scales = &scale,
                            .block_rows = -1,
                            .block_columns = -1,
                            .format = RL_FORMAT_FP8_E4M3};
  ridgeline::IndexerOptions options;
  options.k_quantization = &fp8;
  ridgeline::indexer_logits(context, out, Array{left.data(), {2, 1, 2}}, Array{codes.data(), {2, 2}, kByte},
                            Array{ones.data(), {2, 1}}, Array{numbers.data(), {2}, kIndex},
                            Array{&numbers[2], {2}, kIndex}, options);
  EXPECT_EQ(result, (Values{6, -INFINITY, 14, 20}));

  const Array table{numbers.data(), {1, 1}, kIndex};
  result.assign(4, 0);
  options.leave_rest = 1;
  ridgeline::indexer_logits_paged(context, Array{result.data(), {1, 2, 2}}, Array{left.data(), {1, 2, 1, 2}},
                                  Array{codes.data(), {1, 2, 2}, kByte}, Array{ones.data(), {1, 2, 1}}, table,
                                  Array{&numbers[2], {1, 2}, kIndex}, options);
  EXPECT_EQ(result, (Values{6, 0, 14, 20}));

  ridgeline::AttentionOptions caches;
  caches.k_quantization = caches.v_quantization = &fp8;
  caches.has_scale = 1;
  const Array cache{codes.data(), {1, 2, 1, 2}, kByte};
  ridgeline::attention_paged(context, Array{result.data(), {1, 1, 2}}, Array{left.data(), {1, 1, 2}}, cache,
                             cache, table, Array{&numbers[3], {1}, kIndex}, nullptr, caches);
  EXPECT_EQ(Values(result.begin(), result.begin() + 2), (Values{3, 2}));
}

TEST_F(Api, AttentionOnPackedAndPagedSequences) {
  constexpr DLDataType kIndex{kDLInt, 32, 1};
  std::vector<int32_t> numbers{0, 1, 2, 0, 2, 2};
  const Array q{left.data(), {2, 1, 2}};
  const Array v{right.data(), {2, 1, 2}};
  const Array rows{result.data(), {2, 1, 2}};
  const Array query_starts{numbers.data(), {3}, kIndex};
  const Array key_starts{&numbers[3], {3}, kIndex};
  ridgeline::AttentionOptions options;
  options.has_scale = 1;
  std::vector<std::byte> workspace(
      ridgeline::attention_varlen_workspace_size(context, rows, q, q, v, query_starts, key_starts, options));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::attention_varlen(context, rows, q, q, v, query_starts, key_starts, options);
  EXPECT_EQ(result, (Values{6, 7, 0, 0}));

  numbers = {1, 0, 0, 1, 1, 2};
  const Array cache{right.data(), {2, 1, 1, 2}};
  const Array table{numbers.data(), {2, 2}, kIndex};
  const Array lengths{&numbers[4], {2}, kIndex};
  EXPECT_EQ(ridgeline::attention_paged_workspace_size(context, rows, q, cache, cache, table, lengths), 0U);
  ridgeline::attention_paged(context, rows, q, cache, cache, table, lengths, nullptr, options);
  EXPECT_EQ(result, (Values{7, 8, 6, 7}));
}

TEST_F(Api, BadArraysGiveAStatusAndWriteNothing) {
  expect_failure(rl_matmul(nullptr, &out, &a, nullptr, nullptr), RL_INVALID_TYPE, "matmul: b is missing");
  expect_failure(rl_fill(nullptr, nullptr, 0), RL_INVALID_TYPE, "fill: out is missing");
  const Array no_memory(nullptr, {2, 2});
  expect_failure(rl_matmul(nullptr, &out, &no_memory, &b, nullptr), RL_INVALID_VALUE,
                 "a has shape [2, 2] but no memory");
  const Array negative(left.data(), {-2, 2});
  expect_failure(rl_matmul(nullptr, &out, &negative, &b, nullptr), RL_INVALID_VALUE, "negative size");
  const Array integers(left.data(), {2, 2}, {kDLInt, 32, 1});
  expect_failure(rl_matmul(nullptr, &out, &integers, &b, nullptr), RL_INVALID_TYPE, "a is int32");
  const Array elsewhere(left.data(), {2, 2}, a.dtype, kDLMetal);
  expect_failure(rl_matmul(nullptr, &out, &elsewhere, &b, nullptr), RL_UNSUPPORTED_DEVICE,
                 "a is on a device");
  expect_failure(rl_matmul_workspace_size(nullptr, &out, &a, &b, nullptr, nullptr), RL_INVALID_VALUE,
                 "size is null");
  EXPECT_THROW(ridgeline::matmul(context, out, a, Array(right.data(), {4, 1})), ridgeline::Error);
  EXPECT_EQ(rl_matmul(nullptr, &out, &a, &b, nullptr), RL_OK);
}

TEST_F(Api, BadSettingsGiveAStatusAndWriteNothing) {
  ridgeline::LinearOptions options;
  options.activation = 99;
  expect_failure(rl_linear(&context, &out, &a, &b, &options), RL_INVALID_VALUE, "linear: activation is 99");
  context.num_threads = -1;
  expect_failure(rl_fill(&context, &out, 0), RL_INVALID_VALUE, "num_threads is -1");
  context.device = {kDLCUDA, 0};
  expect_failure(rl_fill(&context, &out, 0), RL_INVALID_VALUE, "the context is for cuda:0");
  context.struct_size = 0;
  expect_failure(rl_fill(&context, &out, 0), RL_INVALID_VALUE, "context.struct_size is 0");
}

TEST(ConvApi, ZeroedOptionsMeanOneAndWinogradNeedsItsWorkspace) {
  std::vector<float> pixels = {1, 2, 3, 4};
  std::vector<float> filter(9, 1);
  std::vector<float> results(4);
  const Array x(pixels.data(), {1, 1, 2, 2});
  const Array weight(filter.data(), {1, 1, 3, 3});
  const Array out(results.data(), {1, 1, 2, 2});
  ridgeline::Context context;
  ridgeline::Conv2dOptions options;
  options.same_padding = 1;
  ridgeline::conv2d(context, out, x, weight, options);
  EXPECT_EQ(results, std::vector<float>(4, 10));

  options.algorithm = RL_CONV_WINOGRAD;
  options.residual = &out;
  EXPECT_EQ(rl_conv2d(&context, &out, &x, &weight, &options), RL_INVALID_VALUE);
  std::vector<char> workspace(ridgeline::conv2d_workspace_size(context, out, x, weight, options));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::conv2d(context, out, x, weight, options);
  for (const float result : results) EXPECT_NEAR(result, 20, 1e-4);
}

TEST(MlpApi, RunsBothLayers) {
  std::vector<float> values = {1, -2};
  std::vector<float> weights = {1, 0, 0, 1};
  std::vector<float> results(2);
  const Array x(values.data(), {2});
  const Array identity(weights.data(), {2, 2});
  const Array out(results.data(), {2});
  ridgeline::MlpOptions options;
  options.activation = RL_ACTIVATION_RELU;
  options.b2 = &x;
  ridgeline::Context context;
  std::vector<char> workspace(ridgeline::mlp_workspace_size(context, out, x, identity, identity, options));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::mlp(context, out, x, identity, identity, options);
  EXPECT_EQ(results, (std::vector<float>{2, -2}));
}

TEST(NormApi, EachNormRuns) {
  std::vector<float> values = {1, 3, 7, 3};
  std::vector<float> results(4);
  std::vector<float> sums(4);
  const Array x(values.data(), {2, 2});
  const Array out(results.data(), {2, 2});
  const Array sum(sums.data(), {2, 2});
  const ridgeline::Context context;
  ridgeline::layer_norm(context, out, x, nullptr, nullptr, 0);
  EXPECT_EQ(results, (std::vector<float>{-1, 1, 1, -1}));

  ridgeline::GroupNormOptions relu;
  relu.activation = RL_ACTIVATION_RELU;
  EXPECT_EQ(ridgeline::group_norm_workspace_size(context, out, x, 1, 0, relu), 0U);
  ridgeline::group_norm(context, out, x, 1, 0, relu);
  EXPECT_EQ(results, (std::vector<float>{0, 1, 1, 0}));

  values = {1, -1, 4, 4};
  ridgeline::RmsNormOptions options;
  options.residual = &x;
  EXPECT_EQ(rl_rms_norm(&context, &out, &x, 0, &options), RL_INVALID_TYPE);
  options.sum = &sum;
  EXPECT_EQ(ridgeline::rms_norm_workspace_size(context, out, x, 0, options), 0U);
  ridgeline::rms_norm(context, out, x, 0, options);
  EXPECT_EQ(results, (std::vector<float>{1, -1, 1, 1}));
  EXPECT_EQ(sums, (std::vector<float>{2, -2, 8, 8}));
}

TEST_F(Api, DrawsAndSums) {
  ridgeline::RandomStream stream;
  stream.key[1] = 42;
  ridgeline::random::normal(context, out, stream);
  EXPECT_FLOAT_EQ(result[1], 0.46713185F);  // JAX's.
  float stored = 0;
  float drawn = 0;
  ridgeline::sum(context, Array(&stored, {}), out);
  ridgeline::random::normal_sum(context, Array(&drawn, {}), stream, 4);
  EXPECT_FLOAT_EQ(stored, result[0] + result[1] + result[2] + result[3]);
  EXPECT_FLOAT_EQ(drawn, stored);
  EXPECT_EQ(ridgeline::random::normal_sum_workspace_size(context, Array(&drawn, {}), stream, 4), 0U);

  const Array columns(result.data(), {2});
  EXPECT_EQ(ridgeline::sum_workspace_size(context, columns, a, 0), 0U);
  ridgeline::sum(context, columns, a, 0);
  EXPECT_EQ(Values(result.begin(), result.begin() + 2), (Values{4, 6}));
  ridgeline::random::uniform(context, out, stream, 7, 7);
  EXPECT_EQ(result, Values(4, 7));
  bool heads = false;
  ridgeline::random::bernoulli(context, Array(&heads, {}, {kDLBool, 8, 1}), stream, 1);
  EXPECT_TRUE(heads);
}

TEST_F(Api, MakesJaxsKeysAndBits) {
  using Words = std::vector<uint32_t>;
  Words words(2);
  const Array key(words.data(), {2}, {kDLUInt, 32, 1});
  ridgeline::RandomStream stream;
  stream.key[1] = 42;
  ridgeline::random::split(context, key, stream);
  EXPECT_EQ(words, (Words{1832780943, 270669613}));
  stream.start = 1;
  ridgeline::random::bits(context, key, stream);
  EXPECT_EQ(words, (Words{0xae0730d9, 0x9dc3f9f9}));
  words = {0, 42};
  stream.key_array = &key;
  ridgeline::random::fold_in(context, key, stream);
  EXPECT_EQ(words, (Words{64467757, 2916123636}));
  expect_failure(rl_random_bits(&context, &out, &stream), RL_INVALID_TYPE, "bits: out is float32");
  expect_failure(rl_random_normal(&context, &out, nullptr), RL_INVALID_TYPE, "stream is missing");
}

TEST_F(Api, AMissingGpuIsAnErrorNotACrash) {
  out.device = {kDLCUDA, 63};
  EXPECT_NE(rl_fill(nullptr, &out, 0), RL_OK);
  EXPECT_EQ(std::string(rl_last_error()).rfind("fill: ", 0), 0U);
}

TEST_F(Api, AStructOfAnotherVersionIsRefused) {
  context.struct_size += sizeof(int64_t);
  expect_failure(rl_fill(&context, &out, 2), RL_INVALID_VALUE, "compile against the header");
}

TEST_F(Api, EachThreadHasItsOwnLastError) {
  rl_fill(nullptr, nullptr, 0);
  std::thread([] { rl_matmul(nullptr, nullptr, nullptr, nullptr, nullptr); }).join();
  EXPECT_EQ(std::string(rl_last_error()).rfind("fill: ", 0), 0U);
}

}  // namespace
