// Tests the CPU back end against float64, on whichever instruction set RIDGELINE_CPU_PATH names. They need no
// Python, so they also run under the sanitizers and on an emulated CPU. Buffers have no slack for an overrun
// to hide in.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "array.h"
#include "ridgeline/ridgeline.hpp"

namespace {

constexpr DLDataType kFloat32{kDLFloat, 32, 1};
constexpr DLDataType kBytes{kDLUInt, 8, 1};
constexpr DLDataType kE4m3{kDLFloat8_e4m3fn, 8, 1};

using Shape = std::vector<int64_t>;
using Values = std::vector<float>;

int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

struct Stored {
  Stored(const Shape& shape, DLDataType type)
      : bytes(count_of(shape) * type.bits / 8), array(bytes.data(), shape, type) {}

  std::vector<std::byte> bytes;
  Array array;
};

// An array of normal samples, or of NaN if no seed is given.
struct Floats {
  explicit Floats(const Shape& shape, unsigned seed = 0)
      : values(count_of(shape), NAN), array(values.data(), shape) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    if (seed != 0) std::ranges::generate(values, [&] { return normal(generator); });
  }

  Values values;
  Array array;
};

struct Context : ridgeline::Context {
  explicit Context(int threads = 3) : space(4 << 20) {
    num_threads = threads;
    workspace = space.data();
    workspace_size = space.size();
  }

  std::vector<std::byte> space;
};

// Random values rounded to a type, and the same values in fp32. A `sum` over an axis of size 1 does each
// conversion.
struct Rounded {
  Rounded(int64_t rows, int64_t columns, DLDataType type, unsigned seed)
      : stored({rows, columns}, type), real({rows, columns}) {
    const Context context;
    ridgeline::sum(context, stored.array, Floats({rows, 1, columns}, seed).array, 1);
    ridgeline::sum(context, real.array, Array(stored.array.data, {rows, 1, columns}, type), 1);
  }

  Stored stored;
  Floats real;
};

void expect_matmul(const Floats& x, const Values& weight, const Floats& out, int64_t k) {
  const int64_t n = std::ssize(weight) / k;
  for (int64_t i = 0; i < std::ssize(out.values); ++i) {
    double sum = 0;
    double sum_of_magnitudes = 0;
    for (int64_t p = 0; p < k; ++p) {
      const double term = double{x.values[i / n * k + p]} * weight[i % n * k + p];
      sum += term;
      sum_of_magnitudes += std::abs(term);
    }
    ASSERT_NEAR(out.values[i], sum, 0x1p-20 * sum_of_magnitudes)
        << "element " << i << ", N " << n << ", K " << k;
  }
}

// These M x N x K cover the streaming path with and without a partial step and over more than one pass, and
// the packed path across each block boundary.
std::vector<std::array<int64_t, 3>> gemm_shapes() {
  return {{1, 7, 128}, {1, 70, 416}, {4, 5, 16416}, {3, 33, 32}, {13, 49, 288}, {290, 17, 32}, {5, 520, 64}};
}

TEST(CpuKernels, MultipliesEveryPlainType) {
  const Context context;
  for (const DLDataType type : {kFloat32, {kDLFloat, 16, 1}, {kDLBfloat, 16, 1}}) {
    for (const auto [m, n, even_k] : gemm_shapes()) {
      const int64_t k = even_k + 3;
      const Rounded x(m, k, type, 1);
      const Rounded weight(n, k, type, 2);
      Floats out({m, n});
      ridgeline::linear(context, out.array, x.stored.array, weight.stored.array);
      expect_matmul(x.real, weight.real.values, out, k);
    }
  }
}

TEST(CpuKernels, MultipliesEveryQuantizedFormat) {
  struct Scheme {
    rl_format format;
    DLDataType values;
    DLDataType scales;
    int64_t block;
  };
  const Context context;
  for (const Scheme& scheme :
       {Scheme{RL_FORMAT_FP8_E4M3, kE4m3, kFloat32, 128},
        Scheme{RL_FORMAT_FP8_E5M2, {kDLFloat8_e5m2, 8, 1}, kFloat32, 16},
        Scheme{RL_FORMAT_MXFP4, kBytes, kBytes, 32}, Scheme{RL_FORMAT_NVFP4, kBytes, kE4m3, 16}}) {
    for (const auto [m, n, k] : gemm_shapes()) {
      const Floats x({m, k}, 1);
      const Floats weight({n, k}, 2);
      Floats real({n, k});
      Floats out({m, n});
      Stored data({n, scheme.values.code == kDLUInt ? k / 2 : k}, scheme.values);
      Stored scales({n, (k + scheme.block - 1) / scheme.block}, scheme.scales);
      Stored global({}, kFloat32);
      ridgeline::Quantization quantization;
      quantization.format = scheme.format;
      quantization.scales = &scales.array;
      quantization.global_scale = scheme.format == RL_FORMAT_NVFP4 ? &global.array : nullptr;
      quantization.block_rows = 1;
      quantization.block_columns = scheme.block;
      ridgeline::quantize(context, data.array, quantization, weight.array);
      ridgeline::dequantize(context, real.array, data.array, quantization);
      for (size_t i = 0; i < real.values.size(); ++i) ASSERT_NEAR(real.values[i], weight.values[i], 1.0);
      ridgeline::LinearOptions options;
      options.weight_quantization = &quantization;
      ridgeline::linear(context, out.array, x.array, data.array, options);
      expect_matmul(x, real.values, out, k);
    }
  }
}

TEST(CpuKernels, Attends) {
  for (const auto& [length, size] : {std::pair<int64_t, int64_t>{1, 3}, {77, 40}, {263, 17}}) {
    const Floats q({length, size}, 1);
    const Floats k({length, size}, 2);
    const Floats v({length, size}, 3);
    Floats out({length, size});
    ridgeline::AttentionOptions options;
    options.is_causal = 1;
    ridgeline::attention(Context(), out.array, q.array, k.array, v.array, nullptr, options);
    for (int64_t query = 0; query < length; ++query) {
      std::vector<double> sums(size);
      double total = 0;
      for (int64_t key = 0; key <= query; ++key) {
        const double dot = std::inner_product(&q.values[query * size], &q.values[query * size] + size,
                                              &k.values[key * size], 0.0);
        const double weight = std::exp(dot / std::sqrt(size));
        total += weight;
        for (int64_t i = 0; i < size; ++i) sums[i] += weight * v.values[key * size + i];
      }
      for (int64_t i = 0; i < size; ++i) ASSERT_NEAR(out.values[query * size + i], sums[i] / total, 1e-5);
    }
  }
}

TEST(CpuKernels, Convolves) {
  constexpr int64_t kChannels = 35;
  constexpr int64_t kSide = 9;
  for (const auto& [algorithm, groups] :
       {std::pair{RL_CONV_DIRECT, int64_t{1}}, {RL_CONV_WINOGRAD, 1}, {RL_CONV_DIRECT, kChannels}}) {
    const int64_t group_channels = kChannels / groups;
    const Floats x({1, kChannels, kSide + 2, kSide + 2}, 1);
    const Floats weight({kChannels, group_channels, 3, 3}, 2);
    Floats out({1, kChannels, kSide, kSide});
    ridgeline::Conv2dOptions options;
    options.algorithm = algorithm;
    options.groups = groups;
    ridgeline::conv2d(Context(), out.array, x.array, weight.array, options);
    for (int64_t i = 0; i < std::ssize(out.values); ++i) {
      const int64_t filter = i / kSide / kSide;
      double sum = 0;
      for (int64_t p = 0; p < 9 * group_channels; ++p) {
        const int64_t line = (groups == 1 ? p / 9 : filter) * (kSide + 2) + i / kSide % kSide + p / 3 % 3;
        sum += double{x.values[line * (kSide + 2) + i % kSide + p % 3]} *
               weight.values[filter * 9 * group_channels + p];
      }
      ASSERT_NEAR(out.values[i], sum, 1e-3) << "algorithm " << algorithm << ", groups " << groups;
    }
  }
}

TEST(CpuKernels, Normalises) {
  constexpr int64_t kWidth = 2100;
  const Floats x({40, kWidth}, 1);
  Floats out({40, kWidth});
  ridgeline::layer_norm(Context(), out.array, x.array, nullptr, nullptr, 0);
  for (size_t first = 0; first < x.values.size(); first += kWidth) {
    const float* row = &x.values[first];
    const double mean = std::accumulate(row, row + kWidth, 0.0) / kWidth;
    const double deviation =
        std::sqrt(std::inner_product(row, row + kWidth, row, 0.0) / kWidth - mean * mean);
    for (int i = 0; i < kWidth; ++i) ASSERT_NEAR(out.values[first + i], (row[i] - mean) / deviation, 1e-5);
  }
}

// Every instruction set samples the same bits, which the Python tests compare with JAX's.
TEST(CpuKernels, SamplesTheKnownBits) {
  uint32_t hash = 0;
  for (const rl_generator generator : {RL_THREEFRY, RL_THREEFRY_LEGACY, RL_PHILOX}) {
    ridgeline::RandomStream stream;
    stream.key[1] = 42;
    stream.generator = generator;
    Floats out({100'001});
    ridgeline::random::normal(Context(), out.array, stream);
    for (const float value : out.values) hash = hash * 31 + std::bit_cast<uint32_t>(value);
  }
  EXPECT_EQ(hash, 1499554982U);
}

TEST(CpuKernels, CallersOnManyThreadsGetTheSameBits) {
  const Floats x({70, 300}, 1);
  const Floats weight({200, 300}, 2);
  const auto matmul = [&](int threads) {
    Floats out({70, 200});
    ridgeline::linear(Context(threads), out.array, x.array, weight.array);
    return out.values;
  };
  const Values expected = matmul(1);
  std::vector<std::jthread> callers;
  for (int threads = 2; threads < 8; ++threads) {
    callers.emplace_back([&, threads] {
      for (int call = 0; call < 3; ++call) EXPECT_EQ(matmul(threads), expected);
    });
  }
}

}  // namespace
