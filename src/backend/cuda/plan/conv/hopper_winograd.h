// Winograd's F(2, 3) along H, on Hopper: its sizes, and which configuration is fastest.
//
// Rows d0 to d3 of x and g0 to g2 of a filter give a pair of result rows from four GEMMs, not six:
//
//   first  = (d1 + d2)(g0 + g1 + g2) / 2 + (d2 - d1)(g0 - g1 + g2) / 2 + (d0 - d2) g0
//   second = (d1 + d2)(g0 + g1 + g2) / 2 - (d2 - d1)(g0 - g1 + g2) / 2 + (d3 - d1) g2
//
// A first phase accumulates the two shared terms over all of K. Their sum and difference then replace them,
// and a second phase adds the last terms. So a result has one accumulator, as in a direct convolution.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backend/cuda/plan/conv/patches.h"
#include "backend/cuda/plan/conv/unfolding.h"
#include "backend/cuda/plan/gpu.h"
#include "core/tensor.h"

namespace ridgeline::paired {

inline constexpr int kPhases = 2;
inline constexpr int kPhasePoints = 2;
inline constexpr int kTaps = 3;
inline constexpr int kAtomChannels = kStageKBytes / 2;
inline constexpr int kPatchSide = kSquareSide + kTaps - 1;
// The side of a patch that is still to be upsampled by two.
inline constexpr int kHalvedPatchSide = kPatchSide / 2 + 1;
inline constexpr int kPatchBytes = round_up(kPatchSide * kPatchSide * kStageKBytes, 1024);
inline constexpr int kPatchStages = 2;
inline constexpr std::array kWidths = {32, 96, 128, 160};  // A tile has one of these numbers of filters.
// Tiles up to this width have the registers to skip the empty half of a frame's last atom.
inline constexpr int kWidestSkipping = 96;
inline constexpr int kInterleavedFilters = 32;

// Returns the GEMM column for a filter. A thread's accumulators are two neighbouring columns in every eight,
// and in this order they are neighbouring filters, which it can store as a vector. The function is its own
// inverse.
RL_HOST_DEVICE constexpr int interleaved_filter(int filter) {
  return (filter & ~0x1e) | (filter & 0x18) >> 2 | (filter & 0x06) << 2;
}

// Transformed filters are dense, in the weight's type. Their rows are interleaved filters, and their columns
// are ordered as [phase][frame][swizzle atom of channels][filter x][point][channel]. The padding after the
// last filter or channel is zero.
inline Dims transformed_shape(int64_t filters, int64_t channels, int64_t frames = 1) {
  return {round_up(filters, kInterleavedFilters),
          round_up(channels, kAtomChannels) * frames * kPhases * kTaps * kPhasePoints};
}

// Byte offsets into a block's shared memory, which starts with the stages of the patch pipeline.
struct Layout {
  static constexpr int kBarrierBytes = 256;
  static constexpr int kMostStages = 12;
  static constexpr int kFilters = kPatchStages * kPatchBytes;

  int stage_bytes;  // A filter stage holds one phase's points for one filter column.
  int stages;
  int barriers;
  int total;

  RL_HOST_DEVICE explicit constexpr Layout(int width)
      : stage_bytes(kPhasePoints * width * kStageKBytes),
        stages(smaller((kHopperSharedBytes - kFilters - kBarrierBytes) / stage_bytes, kMostStages)),
        barriers(kFilters + stages * stage_bytes),
        total(barriers + kBarrierBytes) {}
};

struct Config {
  int width = 0;
  int blocks = 0;
  double microseconds = 0;

  std::string name() const;
};

// The operands as the kernel reads them. An upsampling by two is left to the kernel, which reads each pixel
// of the patch twice.
struct Staged {
  ReadableImages images;  // The images as they lie in memory, before that upsampling.
  bool doubles_pixels;
  Matrix transformed;
  bool transforms;  // Whether this call must transform the filters. Otherwise `prepare` has done so.
  size_t workspace_bytes;
};
Staged stage(const ConvProblem& problem, std::byte* workspace);

inline bool ends_in_half_atom(const Windows& windows) {
  return (windows.channels - 1) % kAtomChannels < kAtomChannels / 2;
}

// Whether upsampling makes d1 equal to d2, so that one of the four GEMMs is zero.
inline bool repeats_lines(const Windows& windows) {
  return windows.upsample == 2 && windows.along_h.padding % 2 == 1;
}

// Returns the configurations, the fastest first. Their times count the filter transform even if it is
// prepared, so that preparing changes no choice and no bits.
std::vector<Config> ranked_configs(const ConvProblem& problem, int sm_limit);

}  // namespace ridgeline::paired
