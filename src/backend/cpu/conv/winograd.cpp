// Winograd F(4x4, 3x3) convolution. In each round, the threads first transform some blocks of input tiles
// into the workspace. Then each task multiplies one block by one panel of filters, at all 36 points, and
// transforms its accumulators into outputs.
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "backend/cpu/conv/conv.h"
#include "backend/cpu/conv/transforms.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"

namespace ridgeline::cpu {
namespace {

using namespace winograd;

constexpr int kBlockTiles = 72;
constexpr int kMaxStripTiles = 16;  // A strip is adjacent tiles that share their lines of pixels.
constexpr int64_t kRoundBytes = 12 << 20;
// The strides from one Winograd point to the next. The extra cache line keeps the 36 points in different
// cache sets.
constexpr int64_t kInputPitch = kBlockTiles * kChannelsPerBlock + 16;
constexpr int64_t kAccPitch = kBlockTiles * kPanelFilters + 16;
constexpr int64_t kFilterPitch = int64_t{kChannelsPerBlock} * kPanelFilters;
constexpr int64_t kChannelBlockFloats = kPoints * kInputPitch;
constexpr int64_t kLineFloats = int64_t{kMaxStripTiles * kTile + 2} * kChannelsPerBlock;

struct alignas(64) Scratch {
  std::array<float, kPoints * kAccPitch> acc;
  std::array<float, kBlockFloats> filters;
  std::array<float, kPatch * kLineFloats> lines;
};

Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

Channels part_of(int64_t all, int64_t index, int limit) {
  return {index * limit, static_cast<int>(std::min<int64_t>(limit, all - index * limit))};
}

class Tiling {
 public:
  explicit Tiling(const Windows& windows)
      : tiles_w_(ceil_div(windows.along_w.output, kTile)),
        tiles_h_(ceil_div(windows.along_h.output, kTile)),
        tiles_(windows.images * tiles_h_ * tiles_w_),
        channel_blocks_(ceil_div(windows.channels, kChannelsPerBlock)) {}

  int64_t tiles() const { return tiles_; }
  int64_t channel_blocks() const { return channel_blocks_; }
  int64_t blocks() const { return ceil_div(tiles_, kBlockTiles); }
  int64_t block_floats() const { return channel_blocks_ * kChannelBlockFloats; }
  int64_t round_blocks() const {
    const int64_t limit = std::max<int64_t>(1, kRoundBytes / (std::max<int64_t>(block_floats(), 1) * 4));
    return ceil_div(blocks(), ceil_div(blocks(), limit));
  }
  int tiles_in(int64_t block) const {
    return static_cast<int>(tiles_ / blocks() + (block < tiles_ % blocks() ? 1 : 0));
  }

  // Calls visit(index of the first tile in the block, first line of output) for each strip of tiles. The line
  // may reach past the image.
  template <class Visit>
  void for_each_strip(int64_t block, Visit&& visit) const {
    const int64_t first = tiles_ / blocks() * block + std::min(block, tiles_ % blocks());
    for (int64_t tile = 0; tile < tiles_in(block);) {
      const int64_t row = (first + tile) / tiles_w_;
      const int64_t column = (first + tile) % tiles_w_;
      const int64_t count = std::min({int64_t{kMaxStripTiles}, tiles_w_ - column, tiles_in(block) - tile});
      visit(tile,
            Line{row / tiles_h_, row % tiles_h_ * kTile, column * kTile, static_cast<int>(count * kTile)});
      tile += count;
    }
  }

 private:
  int64_t tiles_w_;
  int64_t tiles_h_;
  int64_t tiles_;
  int64_t channel_blocks_;
};

// Transforms a panel of filters into the layout [point][channel][filter].
void transform_panel(const Matrix& weight, Channels filters, Channels channels, float* transformed) {
  for (int64_t channel = 0; channel < kChannelsPerBlock; ++channel) {
    std::array<float, size_t{9} * kPanelFilters> weights{};
    for (int64_t position = 0; position < 9 && channel < channels.count; ++position) {
      const Matrix at_position{weight.address({0, position / 3}, position % 3, channels.first + channel),
                               weight.dtype, 0, weight.batch_strides.outer};
      pack_rows(at_position, {{}, 0, filters.first, 1, filters.count}, &weights[position * kPanelFilters], 0);
    }
    transform<FilterTransform>({weights.data(), int64_t{3} * kPanelFilters, kPanelFilters},
                               {transformed + channel * kPanelFilters, kPatch * kFilterPitch, kFilterPitch},
                               kPanelFilters);
  }
}

// Transforms a block of input tiles into the layout [point][tile][channel].
void transform_inputs(const Windows& windows, const Tiling& tiling, int64_t block, Channels channels,
                      float* transformed) {
  float* lines = thread_scratch().lines.data();
  tiling.for_each_strip(block, [&](int64_t first_tile, Line line) {
    const int tiles = line.pixels / kTile;
    line.pixels += kPatch - kTile;
    for (int64_t y = 0; y < kPatch; ++y)
      pack_line(
          windows,
          {line.image, line.y + y - windows.along_h.padding, line.x - windows.along_w.padding, line.pixels},
          channels, lines + y * kLineFloats, kChannelsPerBlock);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      transform<InputTransform>(
          {lines + tile * kTile * kChannelsPerBlock, kLineFloats, kChannelsPerBlock},
          {transformed + (first_tile + tile) * kChannelsPerBlock, kPatch * kInputPitch, kInputPitch},
          channels.count);
    }
  });
}

void multiply_channel_block(const float* inputs, int tiles, int channels, const float* filters,
                            int filter_count, bool zero_init, const Microkernel& kernel) {
  Scratch& scratch = thread_scratch();
  // The next point's filters are prefetched from memory, and its inputs from the last-level cache, a part
  // before each micro-kernel call.
  const int64_t gemms = ceil_div(filter_count, kernel.columns) * ceil_div(tiles, kernel.max_rows);
  const auto prefetch_part = [&](const float* next, int64_t size, int64_t index) {
    constexpr int kLine = 16;
    for (int64_t i = size * index / gemms; i < size * (index + 1) / gemms; i += kLine)
      __builtin_prefetch(next + i, 0, 2);
  };
  for (int64_t point = 0; point < kPoints; ++point, inputs += kInputPitch, filters += kFilterPitch) {
    for (int column = 0, index = 0; column < filter_count; column += kernel.columns) {
      for (int64_t tile = 0; tile < tiles; tile += kernel.max_rows, ++index) {
        prefetch_part(filters + kFilterPitch, kFilterPitch, index);
        prefetch_part(inputs + kInputPitch, int64_t{tiles} * kChannelsPerBlock, index);
        kernel.multiply({static_cast<int>(std::min<int64_t>(kernel.max_rows, tiles - tile)), kernel.columns,
                         channels, inputs + tile * kChannelsPerBlock, kChannelsPerBlock, filters + column,
                         kPanelFilters, &scratch.acc[point * kAccPitch + tile * kPanelFilters + column],
                         kPanelFilters, zero_init});
      }
    }
  }
}

// The transforms spread an infinity or a NaN over a whole tile, so such a tile is computed directly.
void finish_block(const ConvProblem& problem, const Tiling& tiling, int64_t block, Channels filters,
                  const Microkernel& kernel) {
  constexpr int kTileFloats = kTile * kTile * kPanelFilters;
  const Windows& windows = problem.windows;
  std::vector<Line> non_finite;
  tiling.for_each_strip(block, [&](int64_t tile, const Line& strip) {
    for (int64_t x = strip.x; x < strip.x + strip.pixels; x += kTile, ++tile) {
      std::array<float, kTileFloats> results;
      transform<OutputTransform>({&thread_scratch().acc[tile * kPanelFilters], kPatch * kAccPitch, kAccPitch},
                                 {results.data(), int64_t{kTile} * kPanelFilters, kPanelFilters},
                                 kPanelFilters);
      const bool finite = all_finite(results.data(), kTileFloats);
      for (int64_t y = 0; y < std::min<int64_t>(kTile, windows.along_h.output - strip.y); ++y) {
        const Line line{strip.image, strip.y + y, x,
                        static_cast<int>(std::min<int64_t>(kTile, windows.along_w.output - x))};
        if (finite) {
          finish_line(problem, line, filters, &results[y * kTile * kPanelFilters], kPanelFilters);
        } else {
          non_finite.push_back(line);
        }
      }
    }
  });
  constexpr size_t kLines = kMaxDirectWindows / kTile;
  for (size_t first = 0; first < non_finite.size(); first += kLines)
    convolve_directly(problem,
                      std::span(non_finite).subspan(first, std::min(kLines, non_finite.size() - first)),
                      filters, kernel);
}

void compute_panel(const ConvProblem& problem, const Tiling& tiling, int64_t block, const float* inputs,
                   Channels filters, const Microkernel& kernel) {
  Scratch& scratch = thread_scratch();
  if (tiling.channel_blocks() == 0 || filters.count < kPanelFilters) scratch.acc.fill(0);
  for (int64_t channel_block = 0; channel_block < tiling.channel_blocks(); ++channel_block) {
    const Channels channels = part_of(problem.windows.channels, channel_block, kChannelsPerBlock);
    const float* transformed = scratch.filters.data();
    if (problem.transformed != nullptr) {
      transformed = reinterpret_cast<const float*>(problem.transformed) +
                    (filters.first / kPanelFilters * tiling.channel_blocks() + channel_block) * kBlockFloats;
    } else {
      transform_panel(problem.weight, filters, channels, scratch.filters.data());
    }
    multiply_channel_block(inputs + channel_block * kChannelBlockFloats, tiling.tiles_in(block),
                           channels.count, transformed, filters.count, channel_block == 0, kernel);
  }
  finish_block(problem, tiling, block, filters, kernel);
}

void transform_filters(const TransformProblem& problem, const Context& context) {
  const int64_t channel_blocks = ceil_div(problem.channels, kChannelsPerBlock);
  parallel_for(ceil_div(problem.filters, kPanelFilters) * channel_blocks, context.threads, [&](int64_t task) {
    transform_panel(problem.weight, part_of(problem.filters, task / channel_blocks, kPanelFilters),
                    part_of(problem.channels, task % channel_blocks, kChannelsPerBlock),
                    reinterpret_cast<float*>(problem.transformed) + task * kBlockFloats);
  });
}

const Registration<TransformProblem> kTransform({transform_filters});

}  // namespace

bool winograd_is_faster(const ConvProblem& problem, bool batch_invariant) {
  Windows windows = problem.windows;
  if (batch_invariant) windows.images = 1;
  // Winograd needs enough outputs to pay for the filters' transform, in tiles that are at least half full.
  return windows.suit_winograd() && windows.channels >= kMinUsefulChannels &&
         problem.filters >= kMinUsefulChannels && windows.count() >= 256 &&
         2 * windows.count() >= Tiling(windows).tiles() * kTile * kTile;
}

size_t winograd_workspace_bytes(const ConvProblem& problem) {
  const Tiling tiling(problem.windows);
  return tiling.round_blocks() * tiling.block_floats() * sizeof(float);
}

void winograd_conv(const ConvProblem& problem, const Microkernel& kernel, int threads, std::byte* workspace) {
  const Windows& windows = problem.windows;
  const Tiling tiling(windows);
  const int64_t panels = ceil_div(problem.filters, kPanelFilters);
  auto* inputs = reinterpret_cast<float*>(workspace);
  threads = threads_worth_waking(problem, threads);
  for (int64_t group = 0; group < windows.groups; ++group) {
    for (int64_t first = 0; first < tiling.blocks(); first += tiling.round_blocks()) {
      const int64_t blocks = std::min(tiling.round_blocks(), tiling.blocks() - first);
      parallel_for(blocks * tiling.channel_blocks(), threads, [&](int64_t task) {
        Channels channels = part_of(windows.channels, task % tiling.channel_blocks(), kChannelsPerBlock);
        channels.first += group * windows.channels;
        transform_inputs(windows, tiling, first + task / tiling.channel_blocks(), channels,
                         inputs + task * kChannelBlockFloats);
      });
      parallel_for(panels * blocks, threads, [&](int64_t task) {
        Channels filters = part_of(problem.filters, task / blocks, kPanelFilters);
        filters.first += group * problem.filters;
        compute_panel(problem, tiling, first + task % blocks, inputs + task % blocks * tiling.block_floats(),
                      filters, kernel);
      });
    }
  }
}

}  // namespace ridgeline::cpu
