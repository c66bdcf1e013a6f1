// The sampler: it computes any elements of any random stream, from one source for every back end. Each step
// is a loop over a group of elements, which a back end can unroll or vectorise.
#pragma once

#include "core/arithmetic.h"
#include "core/random/transforms.h"
#include "problem/random/problem.h"

namespace ridgeline {

// In JAX's legacy layout, the two outputs of one hash become words j and j + half of an array.
template <class Arithmetic>
struct LegacyBlock {
  // Longer arrays are cut into blocks of this many words, each with a key of its own.
  static constexpr uint32_t kMaxWords = 0xffffffffU;

  WordPair key;
  uint32_t words;

  RL_HOST_DEVICE uint32_t operator[](uint32_t index) const {
    const uint32_t half = words - words / 2;
    const uint32_t lower = index < half ? index : index - half;
    const WordPair both = threefry<Arithmetic>(key, {lower, lower + half == words ? 0 : lower + half});
    return index < half ? both.first : both.second;
  }

  RL_HOST_DEVICE static uint32_t word_of_long_array(WordPair key, uint64_t words, uint64_t index) {
    const auto block = static_cast<uint32_t>(index / kMaxWords);
    const auto whole_blocks = static_cast<uint32_t>(words / kMaxWords);
    const LegacyBlock keys{key, 2 * (whole_blocks + 1)};
    const LegacyBlock own{{keys[2 * block], keys[2 * block + 1]},
                          block < whole_blocks ? kMaxWords : static_cast<uint32_t>(words % kMaxWords)};
    return own[static_cast<uint32_t>(index % kMaxWords)];
  }
};

// The kCount elements from index `first`, which is a multiple of kCount, as the bits to write.
template <int kCount, class Arithmetic = PlainArithmetic>
class Samples {
  static_assert(kCount >= 4 && (kCount & (kCount - 1)) == 0);

 public:
  RL_HOST_DEVICE Samples(Recipe recipe, const Stream& stream, WordPair key, uint64_t first) {
    const int width = sampled_bits(recipe);
    if (recipe.generator == Generator::kThreefryLegacy) {
      hash_legacy(key, first, width, stream.total);
    } else if (recipe.distribution == Distribution::kKeys) {
      hash_keys(recipe.generator, key, first / 2);
    } else if (recipe.generator == Generator::kThreefry) {
      hash_partitionable(key, first, width);
    } else {
      hash_philox(key, first, width);
    }
    if (recipe.distribution >= Distribution::kUniform) transform(recipe, stream);
  }

  // Bits beyond the width of the output type are garbage.
  RL_HOST_DEVICE uint32_t word(int i) const { return low_[i]; }
  RL_HOST_DEVICE uint64_t wide_word(int i) const { return uint64_t{high_[i]} << 32 | low_[i]; }

  RL_HOST_DEVICE void store(int i, int bytes, std::byte* address) const {
    if (bytes == 8) return write_at(address, wide_word(i));
    if (bytes == 4) return write_at(address, low_[i]);
    if (bytes == 2) return write_at(address, static_cast<uint16_t>(low_[i]));
    write_at(address, static_cast<uint8_t>(low_[i]));
  }

 private:
  RL_HOST_DEVICE static int sampled_bits(Recipe recipe) {
    if (recipe.sampled == Dtype::kBfloat16) return NarrowSampler<Dtype::kBfloat16>::kSampledBits;
    return 8 * Recipe{.stored = recipe.sampled}.bytes();
  }

  RL_HOST_DEVICE void hash_partitionable(WordPair key, uint64_t first, int width) {
    const WordPair counter = high_and_low(first);
    for (int i = 0; i < kCount; ++i) {
      const WordPair both = threefry<Arithmetic>(key, {counter.first, counter.second + i});
      high_[i] = both.first;
      low_[i] = width == 64 ? both.second : both.first ^ both.second;
    }
  }

  // Philox derives keys from counters that no other stream uses.
  RL_HOST_DEVICE void hash_keys(Generator generator, WordPair key, uint64_t first_key) {
    const WordPair counter = high_and_low(first_key);
    for (int i = 0; i < kCount / 2; ++i) {
      WordPair child;
      if (generator == Generator::kThreefry) {
        child = threefry(key, {counter.first, counter.second + i});
      } else {
        const WordQuad quad = philox(key, {{counter.second + i, counter.first, 0, 1}});
        child = {quad.words[0], quad.words[1]};
      }
      low_[2 * i] = child.first;
      low_[2 * i + 1] = child.second;
    }
  }

  RL_HOST_DEVICE void hash_philox(WordPair key, uint64_t first, int width) {
    const WordPair counter = high_and_low(width == 64 ? first / 2 : first / 4);
    const auto block = [&](int index) {
      return philox(key, {{counter.second + index, counter.first, 0, 0}});
    };
    if (width == 64) {
      for (int i = 0; i < kCount / 2; ++i) {
        const WordQuad quad = block(i);
        for (int j = 0; j < 2; ++j) {
          high_[2 * i + j] = quad.words[2 * j];
          low_[2 * i + j] = quad.words[2 * j + 1];
        }
      }
      return;
    }
    for (int i = 0; i < kCount / 4; ++i) {
      const WordQuad quad = block(i);
      for (int j = 0; j < 4; ++j) low_[4 * i + j] = quad.words[j];
    }
  }

  // Values narrower than 32 bits are packed into words, from the low end. For 64-bit values, all the high
  // halves come before the low halves.
  RL_HOST_DEVICE void hash_legacy(WordPair key, uint64_t first, int width, uint64_t total) {
    using Block = LegacyBlock<Arithmetic>;
    const uint64_t words = ceil_div(total * width, 32);
    const int sharing = width >= 32 ? 0 : 16 / width;  // log2 of the values in a word.
    const auto fill = [&](uint32_t (&values)[kCount], uint64_t from) {
      if (words < Block::kMaxWords) {
        const Block block{key, static_cast<uint32_t>(words)};
        for (int i = 0; i < kCount; ++i) values[i] = block[static_cast<uint32_t>(from) + (i >> sharing)];
      } else {
        for (int i = 0; i < kCount; ++i)
          values[i] = Block::word_of_long_array(key, words, from + (i >> sharing));
      }
    };
    fill(low_, width == 64 ? total + first : first >> sharing);
    if (width == 64) fill(high_, first);
    if (width >= 32) return;
    for (int i = 0; i < kCount; ++i) low_[i] >>= i * width % 32;
  }

  template <class Function>
  RL_HOST_DEVICE void map(Function&& function) {
    for (uint32_t& bits : low_) bits = same_bits<uint32_t>(function(bits));
  }

  template <class Function>
  RL_HOST_DEVICE void map_wide(Function&& function) {
    for (int i = 0; i < kCount; ++i) {
      const WordPair halves = high_and_low(same_bits<uint64_t>(function(wide_word(i))));
      high_[i] = halves.first;
      low_[i] = halves.second;
    }
  }

  RL_HOST_DEVICE void transform(Recipe recipe, const Stream& stream) {
    const bool normal = recipe.distribution == Distribution::kNormal;
    const auto low = static_cast<float>(stream.low);
    const auto span = static_cast<float>(stream.span);
    if (recipe.distribution == Distribution::kBernoulli) {
      map([&](uint32_t bits) { return unit_uniform(bits) < low ? 1U : 0U; });
    } else if (recipe.sampled == Dtype::kFloat64) {
      if (normal) return map_wide([](uint64_t bits) { return inverted_normal(bits); });
      map_wide([&](uint64_t bits) { return fma(unit_uniform(bits), stream.span, stream.low); });
    } else if (recipe.sampled == Dtype::kFloat16) {
      transform_narrow<Dtype::kFloat16>(normal, low, span);
    } else if (recipe.sampled == Dtype::kBfloat16) {
      transform_narrow<Dtype::kBfloat16>(normal, low, span);
    } else if (!normal) {
      map([&](uint32_t bits) { return fmaf(unit_uniform(bits), span, low); });
    } else if (recipe.generator == Generator::kPhilox) {
      pair_normals();
    } else {
      invert_normals();
    }
    if (recipe.stored == Dtype::kFloat16)
      map([](uint32_t bits) { return uint32_t{round_to_float16(same_bits<float>(bits))}; });
    if (recipe.stored == Dtype::kBfloat16)
      map([](uint32_t bits) { return uint32_t{round_to_bfloat16(same_bits<float>(bits))}; });
  }

  template <Dtype kDtype>
  RL_HOST_DEVICE void transform_narrow(bool normal, float low, float span) {
    using Type = NarrowSampler<kDtype>;
    if (normal) return map([](uint32_t bits) { return Type::normal(bits); });
    map([&](uint32_t bits) { return Type::rounded(Type::unit(bits) * span) + low; });
  }

  // Makes normals by the inverse CDF, with one branch to the tail polynomial for the whole group.
  RL_HOST_DEVICE void invert_normals() {
    float u[kCount];
    float w[kCount];
    int tails = 0;
    for (int i = 0; i < kCount; ++i) {
      const auto inverse = InverseErf::of(signed_uniform(low_[i]));
      u[i] = inverse.u;
      w[i] = inverse.w;
      tails |= inverse.in_tail() ? 1 : 0;
      low_[i] = same_bits<uint32_t>(kRootOfTwo * inverse.central());
    }
    if (tails == 0) return;
    for (int i = 0; i < kCount; ++i) {
      if (const InverseErf inverse{u[i], w[i]}; inverse.in_tail())
        low_[i] = same_bits<uint32_t>(kRootOfTwo * inverse.tail());
    }
  }

  RL_HOST_DEVICE void pair_normals() {
    for (int i = 0; i < kCount; i += 2) {
      const NormalPair pair =
          box_muller<Arithmetic>(static_cast<int32_t>(low_[i]), static_cast<int32_t>(low_[i + 1]));
      low_[i] = same_bits<uint32_t>(pair.first);
      low_[i + 1] = same_bits<uint32_t>(pair.second);
    }
  }

  uint32_t low_[kCount];
  uint32_t high_[kCount] = {};  // Used only by 64-bit values.
};

}  // namespace ridgeline
