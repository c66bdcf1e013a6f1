// The portable GEMM's cp.async loaders. All threads of a block copy each stage, in units of 16 bytes. What
// lies past the end of K becomes zeros.
#pragma once

#include <type_traits>

#include "backend/cuda/sm80/gemm/traits.cuh"

namespace ridgeline::gpu::portable {

// A thread copies the same unit of several rows.
template <int kRows, int kRowBytes, int kThreads>
struct CopyShare {
  static constexpr int kUnits = kRowBytes / kUnitBytes;
  static constexpr int kRowStep = kThreads / kUnits;
  static constexpr int kCopies = kRows / kRowStep;
  static_assert(kRowStep % 8 == 0 && kRows % kRowStep == 0);

  RL_DEVICE static int unit() { return static_cast<int>(threadIdx.x % kUnits); }
  RL_DEVICE static int row(int copy) { return static_cast<int>(threadIdx.x / kUnits) + copy * kRowStep; }
  RL_DEVICE static uint32_t offset(int copy) {
    return swizzled<kRowBytes>(row(0), unit()) + copy * kRowStep * kRowBytes;
  }
};

RL_DEVICE int bytes_of_unit(int bytes_left) { return min(max(bytes_left, 0), kUnitBytes); }

// Loads a K-major operand.
template <int kRows, int kRowBytes, int kThreads>
class RowLoader {
 public:
  // address_of(row) is where a row of the tile starts, and each has `bytes`.
  template <class AddressOf>
  RL_DEVICE RowLoader(const WorkItem& work, int64_t bytes, AddressOf&& address_of) {
    const int64_t first = int64_t{work.k_begin} * kRowBytes + Share::unit() * kUnitBytes;
    left_ = static_cast<int>(smaller(bytes, int64_t{work.k_end} * kRowBytes) - first);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i)
      sources_[i] = ptx::opaque_copy(address_of(Share::row(i)) + first);
  }

  RL_DEVICE void load_next(uint32_t destination) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      ptx::copy_16_bytes(destination + Share::offset(i), sources_[i], bytes_of_unit(left_));
      sources_[i] += kRowBytes;
    }
    left_ -= kRowBytes;
  }

 private:
  using Share = CopyShare<kRows, kRowBytes, kThreads>;

  const std::byte* sources_[Share::kCopies];
  int left_;
};

template <class Traits>
struct ALoader : RowLoader<Traits::kRows, Traits::kAStageKBytes, Traits::kThreads> {
  RL_DEVICE ALoader(const GemmParams& params, const WorkItem& work)
      : ALoader::RowLoader(work, params.problem.k * size_of(Traits::kDtype), [&](int row) {
          return params.problem.a.values.address(work.batch(), a_row_of(params.problem, work, row), 0);
        }) {}
};

template <class Traits>
struct BLoader : RowLoader<Traits::kColumns, Traits::kBStageKBytes, Traits::kThreads> {
  RL_DEVICE BLoader(const GemmParams& params, const WorkItem& work)
      : BLoader::RowLoader(work, params.problem.k * Traits::kBStageKBytes / Traits::kStageK, [&](int row) {
          const BColumn column(params.problem, work, row);
          return column.operand.values.address(work.batch(), column.clamped(params.problem), 0);
        }) {}
};

// Loads a B that is contiguous along N. The stage keeps that layout.
template <class Traits>
class TransposedBLoader {
 public:
  RL_DEVICE TransposedBLoader(const GemmParams& params, const WorkItem& work)
      : pitch_(2 * params.problem.b.values.column_stride) {
    const GemmProblem& problem = params.problem;
    const BColumn column(problem, work, 8 * Share::unit());
    const int first = work.k_begin * Traits::kStageK + Share::row(0);
    source_ = column.operand.values.address(work.batch(), column.index, first);
    bytes_ = bytes_of_unit(2 * min(static_cast<int>(problem.n) - column.index, 8));
    left_ = min(static_cast<int>(problem.k), work.k_end * Traits::kStageK) - first;
  }

  RL_DEVICE void load_next(uint32_t destination) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      ptx::copy_16_bytes(destination + Share::offset(i), source_, i * Share::kRowStep < left_ ? bytes_ : 0);
      source_ += Share::kRowStep * pitch_;
    }
    left_ -= Traits::kStageK;
  }

 private:
  using Share = CopyShare<Traits::kStageK, 2 * Traits::kColumns, Traits::kThreads>;

  const int64_t pitch_;
  const std::byte* source_;
  int bytes_;
  int left_;
};

// Loads A for an implicit GEMM. A row is a convolution's window, and K runs over the filter's positions and,
// within each, over the channels.
template <class Traits>
class WindowLoader {
 public:
  RL_DEVICE WindowLoader(const GemmParams& params, const WorkItem& work)
      : params_(params.windows),
        next_(work.k_begin * Traits::kAStageKBytes + Share::unit() * kUnitBytes),
        end_(work.k_end * Traits::kAStageKBytes) {
    const Windows& windows = params_.windows;
    const int first = work.batch_inner * static_cast<int>(params.problem.m) + work.row;
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const auto [line, x] = params_.outputs_w.divide(first + min(Share::row(i), work.valid_rows - 1));
      const auto [image, y] = params_.outputs_h.divide(line);
      tops_[i] = static_cast<int>(windows.along_h.position(y, 0));
      lefts_[i] = static_cast<int>(windows.along_w.position(x, 0));
      corners_[i] = ptx::opaque_copy(windows.x.address({image * windows.along_t.stride, tops_[i]}, lefts_[i],
                                                       work.batch_outer * windows.channels));
    }
  }

  RL_DEVICE void load_next(uint32_t destination) {
    constexpr int kValueBytes = size_of(Traits::kDtype);
    const Windows& windows = params_.windows;
    const auto [filter_pos, in_position] = params_.position_bytes.divide(next_);
    const auto [filter_row, filter_pos_w] = params_.filter_size_w.divide(filter_pos);
    const auto [frame, filter_pos_h] = params_.filter_size_h.divide(filter_row);
    const int along_h = filter_pos_h * static_cast<int>(windows.along_h.dilation);
    const int along_w = filter_pos_w * static_cast<int>(windows.along_w.dilation);
    const int64_t offset = (frame * windows.along_t.dilation * windows.x.batch_strides.outer +
                            along_h * windows.x.batch_strides.inner + along_w * windows.x.row_stride) *
                               kValueBytes +
                           in_position;
    const int bytes =
        next_ < end_ ? bytes_of_unit(static_cast<int>(windows.channels) * kValueBytes - in_position) : 0;
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const bool inside =
          static_cast<uint32_t>(tops_[i] + along_h) < static_cast<uint32_t>(windows.along_h.input) &&
          static_cast<uint32_t>(lefts_[i] + along_w) < static_cast<uint32_t>(windows.along_w.input);
      ptx::copy_16_bytes(destination + Share::offset(i), corners_[i] + offset, inside ? bytes : 0);
    }
    next_ += Traits::kAStageKBytes;
  }

 private:
  using Share = CopyShare<Traits::kRows, Traits::kAStageKBytes, Traits::kThreads>;

  const WindowParams& params_;
  int next_;
  const int end_;
  const std::byte* corners_[Share::kCopies];
  int tops_[Share::kCopies];
  int lefts_[Share::kCopies];
};

// Fills the pipeline's stages in order, with one cp.async group for each.
template <class Traits>
class StageLoader {
 public:
  RL_DEVICE StageLoader(const GemmParams& params, const WorkItem& work)
      : a_(params, work), b_(params, work) {}

  RL_DEVICE void load_next(uint32_t stage) {
    a_.load_next(stage);
    b_.load_next(stage + Traits::kBOffset);
    ptx::commit_copied_words();
  }

  RL_DEVICE void load_first(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load_next(Traits::first_stage() + i * Traits::kStageBytes);
  }

  RL_DEVICE static uint32_t after(uint32_t stage) {
    const uint32_t first = Traits::first_stage();
    return stage == first + (Traits::kStages - 1) * Traits::kStageBytes ? first : stage + Traits::kStageBytes;
  }

 private:
  std::conditional_t<Traits::kLoadKind == LoadKind::kWindows, WindowLoader<Traits>, ALoader<Traits>> a_;
  std::conditional_t<Traits::kLoadKind == LoadKind::kTransposedB, TransposedBLoader<Traits>, BLoader<Traits>>
      b_;
};

}  // namespace ridgeline::gpu::portable
