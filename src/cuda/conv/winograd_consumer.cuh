// A warp of the Winograd kernel takes two lines of a square. It reads their inputs from the patch, and
// transforms them on their way into wgmma's registers.
#pragma once

#include "cuda/conv/winograd_params.cuh"
#include "cuda/ptx/pairs.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ridgeline::gpu {

enum class WinogradPhase : uint8_t { kShared, kSharedOfRepeatedLines, kOwn };

// Inputs are halved so that no sum of two overflows, and the shared filters are halved too. The sums are
// doubled after each phase.
template <Dtype kDtype, int kWidth>
class WinogradConsumer {
 public:
  RL_DEVICE explicit WinogradConsumer(const WinogradParams& params)
      : params_(params),
        first_filters_(ptx::keep_uniform(ptx::tile_origin(ptx::shared_address(filters_.first_stage()), 0))) {}

  RL_DEVICE void compute(int step) {
    find_own_pixels();
    Sums sums = {};
    if (params_.repeats_lines) {
      multiply<WinogradPhase::kSharedOfRepeatedLines>(sums);
    } else {
      multiply<WinogradPhase::kShared>(sums);
    }
    // Twice their sum and twice their difference, with no register to spare.
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      sums[0][i] = fmaf(2, sums[1][i], 2 * sums[0][i]);
      sums[1][i] = fmaf(-4, sums[1][i], sums[0][i]);
    }
    multiply<WinogradPhase::kOwn>(sums);
    // Only now, or its place would wait in registers that the products need.
    write(tile_at<kWidth>(params_, static_cast<int>(ptx::keep_uniform(step))), sums);
    __syncwarp();
  }

 private:
  static constexpr int kSteps = paired::kSlabChannels / 16;
  static constexpr int kPieces = kWidth / paired::kInterleavedFilters;
  static constexpr int kNoStage = -1;
  static constexpr uint32_t kHalves = kDtype == Dtype::kFloat16 ? 0x38003800 : 0x3f003f00;
  static constexpr uint32_t kSigns = 0x80008000;

  using Sums = float[paired::kPhasePoints][kWidth / 2];
  using Fragment = uint32_t[4];
  using Points = Fragment[paired::kPhasePoints];

  // For every tile anew, since the epilogue has no registers to keep them in.
  RL_DEVICE void find_own_pixels() {
    const int shift = params_.pixel_shift;
    const int top = 2 * ptx::warp_index() + (params_.padding_down & shift);
    first_column_ = ptx::keep(ptx::lane_index() % kSquareSide + (params_.padding_across & shift));
    unit_offset_ = ptx::keep(ptx::lane_index() / kSquareSide * 16);
#pragma unroll
    for (int line = 0; line < 4; ++line)
      line_offsets_[line] =
          ptx::keep_uniform(((top + line) >> shift) * params_.patch_side * kStageDepthBytes);
  }

  // Where this lane's row of each of the four lines starts, in the first step.
  RL_DEVICE void find_lines(int across, uint32_t (&lines)[4]) const {
    const uint32_t column = ptx::shared_address(patches_.data()) + unit_offset_ +
                            ((first_column_ + across) >> params_.pixel_shift) * kStageDepthBytes;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const uint32_t unswizzled = column + line_offsets_[line];
      lines[line] = unswizzled ^ (unswizzled >> 3 & 0x70);
    }
  }

  // (x + y) / 2, or with `kSigns` (x - y) / 2.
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

  // One step's products stay in flight while the next one's inputs are read.
  template <WinogradPhase kPhase>
  RL_DEVICE void multiply(Sums& sums) {
    constexpr int kPoints = kPhase == WinogradPhase::kSharedOfRepeatedLines ? 1 : paired::kPhasePoints;
    int in_flight = kNoStage;
    Points points[2];
#pragma unroll
    for (auto& point : sums) ptx::pin_registers(point);
#pragma unroll 1
    for (int slab = 0; slab < params_.slabs; ++slab, patches_.advance()) {
      patches_.wait_until_full();
#pragma unroll 1
      for (int across = 0; across < paired::kTaps; ++across, filters_.advance()) {
        uint32_t lines[4];
        find_lines(across, lines);
        const uint32_t origin = ptx::advanced(first_filters_, filters_.offset());
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          Points& own = points[step % 2];
          read_points<kPhase>(lines, step, own);
          if (step == 0) filters_.wait_until_full();
#pragma unroll
          for (int point = 0; point < kPoints; ++point) ptx::pin_registers(own[point]);
          ptx::wgmma_fence();
#pragma unroll
          for (int point = 0; point < kPoints; ++point) {
            const uint32_t offset = point * kWidth * kStageDepthBytes + step * kStageDepthBytes / kSteps;
            ptx::RegisterWgmma<kDtype, kWidth>::issue(
                sums[point], own[point], ptx::swizzled_descriptor(ptx::advanced(origin, offset)), true);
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
    for (auto& point : sums) ptx::pin_registers(point);
    release(in_flight);
    __syncwarp();
  }

  RL_DEVICE void release(int stage) const {
    if (stage != kNoStage && ptx::lane_index() == 0) filters_.empty(stage).arrive();
  }

  RL_DEVICE void write(const WinogradTile& tile, const Sums& sums) const {
    const int lane = ptx::lane_index();
    const PixelPlace own{tile.corner.image, tile.corner.y + 2 * ptx::warp_index(), tile.corner.x + lane / 4};
    const auto finish = [&](int piece, PixelRuns& runs) {
      params_.results.template finish<kDtype, 2, kSquareSide / 2>(
          own, tile.first_filter + piece * paired::kInterleavedFilters + lane % 4 * kRunValues, runs);
    };
    // The first piece leaves its registers to the loop.
    PixelRuns runs;
    take_piece<0>(sums, 0, runs);
    finish(0, runs);
#pragma unroll 1
    for (int piece = 1; piece < kPieces; ++piece) {
      take_piece<1>(sums, piece, runs);
      finish(piece, runs);
    }
  }

  template <int kPiece>
  RL_DEVICE static void take_piece(const Sums& sums, int piece, PixelRuns& runs) {
    if constexpr (kPiece + 1 < kPieces) {
      if (piece != kPiece) return take_piece<kPiece + 1>(sums, piece, runs);
    }
#pragma unroll
    for (int i = 0; i < kRunPixels * kRunValues; ++i) {
      const int pixel = i / kRunValues;
      const int block = kPiece * paired::kInterleavedFilters / 8 + i % kRunValues / 2;
      runs[pixel][i % kRunValues] =
          ptx::opaque_copy(2 * ptx::opaque_copy(sums[pixel / 2][4 * block + pixel % 2 * 2 + i % 2]));
    }
  }

  const WinogradParams& params_;
  Ring patches_ = WinogradRings<kWidth>::patches();
  Ring filters_ = WinogradRings<kWidth>::filters();
  const uint32_t first_filters_;
  uint32_t first_column_;  // Of the patch, before any halving.
  uint32_t unit_offset_;
  uint32_t line_offsets_[4];
};

}  // namespace ridgeline::gpu
