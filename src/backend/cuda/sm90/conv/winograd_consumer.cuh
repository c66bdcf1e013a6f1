// A consumer warp of the Winograd kernel computes two rows of a square. It reads their inputs from the patch,
// and applies the input transform on the way into wgmma's registers.
#pragma once

#include "backend/cuda/common/ptx/pairs.cuh"
#include "backend/cuda/common/ptx/wgmma.cuh"
#include "backend/cuda/sm90/conv/winograd_params.cuh"

namespace ridgeline::gpu {

enum class WinogradPhase : uint8_t { kShared, kSharedOfRepeatedLines, kOwn };

// Inputs are halved so that no sum of two overflows, and the shared filters are halved too. The accumulators
// are doubled after each phase to make up for it.
template <Dtype kDtype, int kWidth>
class WinogradConsumer {
 public:
  RL_DEVICE explicit WinogradConsumer(const WinogradParams& params)
      : params_(params),
        first_filters_(ptx::keep_uniform(ptx::tile_origin(ptx::shared_address(filters_.first_stage()), 0))) {}

  RL_DEVICE void compute(int step) {
    find_own_pixels();
    Accumulators acc = {};
    if (params_.repeats_lines) {
      multiply<WinogradPhase::kSharedOfRepeatedLines>(acc);
    } else {
      multiply<WinogradPhase::kShared>(acc);
    }
    // Replace the two accumulators with twice their sum and twice their difference, with no spare register.
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      acc[0][i] = fmaf(2, acc[1][i], 2 * acc[0][i]);
      acc[1][i] = fmaf(-4, acc[1][i], acc[0][i]);
    }
    multiply<WinogradPhase::kOwn>(acc);
    // The tile's position is computed only here, or it would occupy registers that the GEMMs need.
    write(tile_at<kWidth>(params_, static_cast<int>(ptx::keep_uniform(step))), acc);
    __syncwarp();
  }

 private:
  static constexpr int kSteps = paired::kAtomChannels / 16;
  static constexpr int kSubtiles = kWidth / paired::kInterleavedFilters;
  static constexpr int kNoStage = -1;
  static constexpr uint32_t kHalves = kDtype == Dtype::kFloat16 ? 0x38003800 : 0x3f003f00;
  static constexpr uint32_t kSigns = 0x80008000;

  using Accumulators = float[paired::kPhasePoints][kWidth / 2];
  using Fragment = uint32_t[4];
  using Points = Fragment[paired::kPhasePoints];

  // These offsets are recomputed for every tile, since the epilogue has no registers to keep them in.
  RL_DEVICE void find_own_pixels() {
    const int shift = params_.pixel_shift;
    const int top = 2 * ptx::warp_index() + (params_.padding_h & shift);
    first_column_ = ptx::keep(ptx::lane_index() % kSquareSide + (params_.padding_w & shift));
    unit_offset_ = ptx::keep(ptx::lane_index() / kSquareSide * 16);
#pragma unroll
    for (int line = 0; line < 4; ++line)
      line_offsets_[line] = ptx::keep_uniform(((top + line) >> shift) * params_.patch_side * kStageKBytes);
  }

  // Finds this lane's ldmatrix address in each of the four input rows, for the first step of K.
  RL_DEVICE void find_lines(int along_w, uint32_t (&lines)[4]) const {
    const uint32_t column = ptx::shared_address(patches_.data()) + unit_offset_ +
                            ((first_column_ + along_w) >> params_.pixel_shift) * kStageKBytes;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const uint32_t unswizzled = column + line_offsets_[line];
      lines[line] = unswizzled ^ (unswizzled >> 3 & 0x70);
    }
  }

  // Computes (x + y) / 2, or (x - y) / 2 if `signs` is kSigns.
  RL_DEVICE static void halve_sum(const Fragment& x, const Fragment& y, uint32_t signs, Fragment& result) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result[i] = ptx::multiply_add_pairs<kDtype>(y[i], kHalves | signs,
                                                  ptx::multiply_add_pairs<kDtype>(x[i], kHalves, kSigns));
    }
  }

  template <WinogradPhase kPhase>
  RL_DEVICE static void read_points(const uint32_t (&lines)[4], int step, Points& points) {
    const auto read = [&](int line, Fragment& into) { ptx::load_matrices(lines[line] ^ step << 5, into); };
    if constexpr (kPhase == WinogradPhase::kSharedOfRepeatedLines) return read(1, points[0]);
    Fragment inputs[4];
    read(1, inputs[1]);
    read(2, inputs[2]);
    if constexpr (kPhase == WinogradPhase::kShared) {
      halve_sum(inputs[2], inputs[1], 0, points[0]);
      halve_sum(inputs[2], inputs[1], kSigns, points[1]);
    } else {
      read(0, inputs[0]);
      read(3, inputs[3]);
      halve_sum(inputs[0], inputs[2], kSigns, points[0]);
      halve_sum(inputs[3], inputs[1], kSigns, points[1]);
    }
  }

  // Runs one phase. Each step's wgmmas stay in flight while the next step's inputs are read.
  template <WinogradPhase kPhase>
  RL_DEVICE void multiply(Accumulators& acc) {
    constexpr int kPoints = kPhase == WinogradPhase::kSharedOfRepeatedLines ? 1 : paired::kPhasePoints;
    int in_flight = kNoStage;
    Points points[2];
#pragma unroll
    for (auto& point : acc) ptx::pin_registers(point);
#pragma unroll 1
    for (int atom = 0; atom < params_.atoms; ++atom, patches_.advance()) {
      const bool is_half = kWidth <= paired::kWidestSkipping &&
                           params_.frame_atoms.divide(atom).remainder == params_.half_atom;
      patches_.consumer_wait();
#pragma unroll 1
      for (int along_w = 0; along_w < paired::kTaps; ++along_w, filters_.advance()) {
        uint32_t lines[4];
        find_lines(along_w, lines);
        const uint32_t origin = ptx::advanced(first_filters_, filters_.offset());
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step == kSteps / 2 && is_half) break;
          Points& own = points[step % 2];
          read_points<kPhase>(lines, step, own);
          if (step == 0) filters_.consumer_wait();
#pragma unroll
          for (int point = 0; point < kPoints; ++point) ptx::pin_registers(own[point]);
          ptx::wgmma_fence();
#pragma unroll
          for (int point = 0; point < kPoints; ++point) {
            const uint32_t offset = point * kWidth * kStageKBytes + step * kStageKBytes / kSteps;
            ptx::RegisterWgmma<kDtype, kWidth>::issue(
                acc[point], own[point], ptx::swizzled_descriptor(ptx::advanced(origin, offset)), true);
          }
          ptx::wgmma_commit();
          ptx::wgmma_wait<1>();
          if (step == 0) release(in_flight);
        }
        in_flight = filters_.stage();
      }
      patches_.empty(patches_.stage()).arrive();
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& point : acc) ptx::pin_registers(point);
    release(in_flight);
    __syncwarp();
  }

  RL_DEVICE void release(int stage) const {
    if (stage != kNoStage && ptx::lane_index() == 0) filters_.empty(stage).arrive();
  }

  RL_DEVICE void write(const WinogradTile& tile, const Accumulators& acc) const {
    const int lane = ptx::lane_index();
    const PixelPlace own{tile.corner.image, tile.corner.y + 2 * ptx::warp_index(), tile.corner.x + lane / 4};
    const auto finish = [&](int subtile, PixelVectors& vectors) {
      params_.results.template finish<kDtype, 2, kSquareSide / 2>(
          own, tile.first_filter + subtile * paired::kInterleavedFilters + lane % 4 * kVectorValues, vectors);
    };
    // The first epilogue subtile is finished outside the loop, which can then use its registers.
    PixelVectors vectors;
    take_subtile<0>(acc, 0, vectors);
    finish(0, vectors);
    if constexpr (kSubtiles > 1) {
#pragma unroll 1
      for (int subtile = 1; subtile < kSubtiles; ++subtile) {
        take_subtile<1>(acc, subtile, vectors);
        finish(subtile, vectors);
      }
    }
  }

  template <int kSubtile>
  RL_DEVICE static void take_subtile(const Accumulators& acc, int subtile, PixelVectors& vectors) {
    if constexpr (kSubtile + 1 < kSubtiles) {
      if (subtile != kSubtile) return take_subtile<kSubtile + 1>(acc, subtile, vectors);
    }
#pragma unroll
    for (int i = 0; i < kVectorPixels * kVectorValues; ++i) {
      const int pixel = i / kVectorValues;
      const int block = kSubtile * paired::kInterleavedFilters / 8 + i % kVectorValues / 2;
      vectors[pixel][i % kVectorValues] =
          ptx::opaque_copy(2 * ptx::opaque_copy(acc[pixel / 2][4 * block + pixel % 2 * 2 + i % 2]));
    }
  }

  const WinogradParams& params_;
  Pipeline patches_ = WinogradPipelines<kWidth>::patches();
  Pipeline filters_ = WinogradPipelines<kWidth>::filters();
  const uint32_t first_filters_;
  uint32_t first_column_;  // This lane's column in the patch, before any halving for upsampling.
  uint32_t unit_offset_;
  uint32_t line_offsets_[4];
};

}  // namespace ridgeline::gpu
