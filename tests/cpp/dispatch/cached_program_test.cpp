// A cached program against the checks and the program that it stands in for.
#include "dispatch/cached_program.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "core/error.h"
#include "dispatch/check.h"

namespace ridgeline {
namespace {

constexpr int kFloats = 256;
constexpr int kAlignedFloats = kPlannedAlignment / sizeof(float);

struct alignas(kPlannedAlignment) Memory : std::array<float, kFloats> {
  Memory() : array() { std::iota(begin(), end(), 0.0F); }
};

// Where a, b, c and out start.
using Offsets = std::array<int, 4>;

// On 2 x 2 matrices whose rows lie apart, so that two can interleave.
class Addmm {
 public:
  Addmm(Memory& memory, const Offsets& offsets) {
    for (size_t i = 0; i < offsets.size(); ++i) {
      tensors_[i] = {
          .data = reinterpret_cast<std::byte*>(&memory[offsets[i]]), .shape = {2, 2}, .strides = {8, 1}};
      (i + 1 < offsets.size() ? arguments_.inputs[i] : arguments_.results[0]) = &tensors_[i];
      addresses_.push_back(tensors_[i].data);
    }
    arguments_.operation = &operation_named("addmm");
    arguments_.attributes = {{}, {}, {.real = 1}, {.real = 1}};
  }

  bool is_accepted() const {
    try {
      check_memory(arguments_);
      return true;
    } catch (const Exception&) {
      return false;
    }
  }
  Program program() const { return {arguments_, {.num_threads = 1}}; }
  const Addresses& addresses() const { return addresses_; }

 private:
  std::array<Tensor, 4> tensors_;
  Arguments arguments_;
  Addresses addresses_;
};

bool suits(const Offsets& recorded, const Offsets& later) {
  Memory memory;
  return CachedProgram(Addmm(memory, recorded).program(), nullptr).suits(Addmm(memory, later).addresses());
}

TEST(CachedProgram, SuitsArraysThatMovedAndKeptTheirAlignment) {
  EXPECT_TRUE(suits({0, 16, 32, 48}, {100, 100, 64, 4}));
  EXPECT_TRUE(suits({1, 16, 32, 48}, {5, 16, 32, 48}));
  EXPECT_FALSE(suits({0, 16, 32, 48}, {1, 16, 32, 48}));
}

TEST(CachedProgram, KeepsAnAccumulationInPlace) {
  EXPECT_TRUE(suits({0, 16, 32, 32}, {0, 16, 64, 64}));
  EXPECT_FALSE(suits({0, 16, 32, 32}, {0, 16, 32, 64}));
  EXPECT_FALSE(suits({0, 16, 32, 64}, {0, 16, 32, 32}));
}

TEST(CachedProgram, RunsOnlyWhatTheChecksAcceptAndGivesTheProgramsResult) {
  std::mt19937 random(1);
  const auto draw = [&] {
    Offsets offsets{};
    for (int& offset : offsets) offset = kAlignedFloats * std::uniform_int_distribution(0, 12)(random);
    return offsets;
  };
  int replayed = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    Memory first;
    Memory got;
    Memory expected;
    const Addmm recorded(first, draw());
    if (!recorded.is_accepted()) continue;
    const CachedProgram replay(recorded.program(), nullptr);
    const Offsets offsets = draw();
    const Addmm later(got, offsets);
    if (!replay.suits(later.addresses())) continue;
    ASSERT_TRUE(later.is_accepted());
    replay.launch(later.addresses(), nullptr, nullptr);
    Addmm(expected, offsets).program().launch(nullptr, nullptr);
    ASSERT_EQ(got, expected);
    ASSERT_EQ(first, Memory());
    ++replayed;
  }
  EXPECT_GT(replayed, 100);
}

}  // namespace
}  // namespace ridgeline
