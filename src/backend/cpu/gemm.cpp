// The CPU's GEMM and grouped GEMM: cache blocking around the micro-kernel, with packed operands, or with
// streamed weights for a few rows.
#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <vector>

#include "backend/cpu/epilogue.h"
#include "backend/cpu/groups.h"
#include "backend/cpu/microkernel.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/streaming.h"
#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"
#include "problem/gemm/problem.h"

namespace ridgeline::cpu {
namespace {

// A task owns one block of the result and all of K, so threads share nothing. One panel of B stays in L1
// while it is multiplied by a block of A from L2.
constexpr int kBlockRows = 288;
constexpr int kBlockColumns = kMaxEpilogueColumns;
constexpr int kBlockK = 256;
// Strides that are not powers of two keep neighbouring rows in different cache sets.
constexpr int kPackedStride = kBlockK + 16;
constexpr int kAccStride = kBlockColumns + 16;
constexpr int kPrefetchedRows = 2;
// Packing a value costs about as much as this many multiply-adds.
constexpr int kPackingCost = 16;
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 20;

struct alignas(64) Scratch {
  std::array<float, size_t{kBlockRows} * kPackedStride> a;
  std::array<float, size_t{kMaxPanelWidth} * kBlockK> b;
  std::array<float, size_t{kBlockRows} * kAccStride> acc;
};

Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  return *scratch;
}

int part_of(int64_t size, int64_t first, int limit) {
  return static_cast<int>(std::min<int64_t>(limit, size - first));
}

struct Blocking {
  int rows;
  int columns;
};

// Cuts the result into equal blocks, in the number that the threads finish soonest. Smaller blocks balance
// the load better, but pack each value more often.
Blocking choose_blocking(const GemmProblem& problem, int64_t m, int64_t matrices, const Microkernel& kernel,
                         int threads) {
  const int64_t min_row_blocks = ceil_div(m, kBlockRows);
  const int64_t min_column_blocks = ceil_div(problem.n, problem.gated() ? kBlockColumns / 2 : kBlockColumns);
  Blocking best{};
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int64_t row_blocks = min_row_blocks; row_blocks < min_row_blocks + threads; ++row_blocks) {
    for (int64_t column_blocks = min_column_blocks;
         column_blocks < min_column_blocks + ceil_div<int64_t>(threads, row_blocks); ++column_blocks) {
      const int64_t rows = round_up(ceil_div(m, row_blocks), kernel.max_rows);
      const int64_t columns = round_up(ceil_div(problem.n, column_blocks), kernel.columns);
      const int64_t rounds = ceil_div(ceil_div(m, rows) * ceil_div(problem.n, columns) * matrices, threads);
      const int64_t cost = rounds * (rows + kPackingCost) * (columns + kPackingCost);
      if (cost >= best_cost) continue;
      best_cost = cost;
      best = {static_cast<int>(rows), static_cast<int>(columns)};
    }
  }
  return best;
}

void accumulate(const Operand& b, const Block& result, int64_t first_k, int block_k,
                const Microkernel& kernel, Scratch& scratch, float* acc) {
  for (int column = 0; column < result.columns; column += kernel.columns) {
    const int columns = std::min(kernel.columns, result.columns - column);
    pack_panel(b, {result.batch, result.first_column + column, first_k, columns, block_k}, kernel,
               scratch.b.data());
    // Meanwhile the next panel is prefetched, a few of its rows at a time.
    Block ahead{result.batch, result.first_column + column + columns, first_k, 0, block_k};
    int left = std::min(kernel.columns, result.columns - column - columns);
    for (int64_t row = 0; row < result.rows; row += kernel.max_rows) {
      ahead.first_row += ahead.rows;
      ahead.rows = std::min(left, kPrefetchedRows);
      left -= ahead.rows;
      prefetch(b.values, ahead);
      kernel.multiply({static_cast<int>(std::min<int64_t>(kernel.max_rows, result.rows - row)), columns,
                       block_k, &scratch.a[row * kPackedStride], kPackedStride, scratch.b.data(),
                       kernel.columns, acc + row * kAccStride + column, kAccStride, first_k == 0});
    }
  }
}

void pack_a(const Operand& a, const Groups& groups, const Block& block, float* packed, int64_t stride) {
  if (!groups.gathers()) return pack_rows(a, block, packed, stride);
  for (int64_t row = 0; row < block.rows; ++row) {
    pack_rows(a, {block.batch, groups.source_of(block.first_row + row), block.first_column, 1, block.columns},
              packed + row * stride, stride);
  }
}

void accumulate_packed(const GemmProblem& problem, const Operand& a, const Block& result,
                       const Microkernel& kernel, Scratch& scratch, int up_offset) {
  float* acc = scratch.acc.data();
  const int64_t passes = std::max<int64_t>(1, ceil_div(problem.k, kBlockK));
  const auto even_block_k = static_cast<int>(round_up(ceil_div(problem.k, passes), kMaxPanelWidth));
  for (int64_t first_k = 0; first_k < problem.k; first_k += even_block_k) {
    const int block_k = part_of(problem.k, first_k, even_block_k);
    pack_a(a, problem.groups, {result.batch, result.first_row, first_k, result.rows, block_k},
           scratch.a.data(), kPackedStride);
    accumulate(problem.b, result, first_k, block_k, kernel, scratch, acc);
    if (problem.gated()) accumulate(problem.b_up, result, first_k, block_k, kernel, scratch, acc + up_offset);
  }
}

void accumulate_streamed(const GemmProblem& problem, const Operand& a, const Block& result,
                         const Microkernel& kernel, Scratch& scratch, int up_offset) {
  static_assert(kMaxStreamedRows * kMaxStreamedK <= kBlockRows * kPackedStride);
  for (int64_t first_k = 0; first_k < problem.k; first_k += kMaxStreamedK) {
    const int block_k = part_of(problem.k, first_k, kMaxStreamedK);
    const auto add = [&](const Operand& b, float* acc) {
      pack_a(a, problem.groups, {result.batch, result.first_row, first_k, result.rows, block_k},
             scratch.a.data(), padded_k(block_k));
      stream(b, {result.batch, result.first_column, first_k, result.columns, block_k}, scratch.a.data(),
             result.rows, kernel, acc, kAccStride);
    };
    add(problem.b, scratch.acc.data());
    if (problem.gated()) add(problem.b_up, &scratch.acc[up_offset]);
  }
}

void compute_block(const GemmProblem& problem, const Operand& a, const Block& result,
                   const Microkernel& kernel, bool streams) {
  Scratch& scratch = thread_scratch();
  float* acc = scratch.acc.data();
  const int width = round_up(result.columns, kernel.columns);
  const int up_offset = problem.gated() ? width : 0;
  for (int64_t row = 0; row < result.rows && (streams || problem.k == 0); ++row)
    std::fill_n(acc + row * kAccStride, width + up_offset, 0.0F);
  (streams ? accumulate_streamed : accumulate_packed)(problem, a, result, kernel, scratch, up_offset);
  for (int64_t row = 0; row < result.rows; ++row) {
    float* values = acc + row * kAccStride;
    apply_epilogue(problem.epilogue, problem.out,
                   {result.batch, result.first_row + row, result.first_column, 1, result.columns}, values,
                   values + up_offset);
  }
}

void fill_gap(const GemmProblem& problem, const Block& gap) {
  for (int64_t index = 0; index < gap.rows; ++index) {
    const Block row{{}, gap.first_row + index, gap.first_column, 1, gap.columns};
    std::array<float, kBlockColumns> values{};
    add_scaled(problem.epilogue.residual, problem.epilogue.residual_scale, row, values.data());
    store_row(problem.out, row, values.data());
  }
}

int useful_threads(const GemmProblem& problem, int64_t all_rows, int64_t matrices, int threads) {
  const double work = static_cast<double>(all_rows + kPackingCost * matrices) *
                      static_cast<double>(problem.n) * static_cast<double>(problem.k + 16);
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
}

void grouped_gemm(const GemmProblem& problem, const Microkernel& kernel, int threads, int max_streamed_rows) {
  check_groups(problem.groups, problem.m);
  std::vector<Segment> parts;
  int64_t all_rows = 0;
  problem.groups.for_each_segment(problem.m, [&](Segment segment) {
    const auto height = static_cast<int>(ceil_div(segment.rows, ceil_div(segment.rows, kBlockRows)));
    for (int64_t row = 0; row < segment.rows; row += height) {
      parts.push_back(
          {segment.group, segment.first_row + row, part_of(segment.rows, row, height), segment.scale_shift});
    }
    all_rows += segment.rows;
  });
  if (parts.empty()) return;
  threads = useful_threads(problem, all_rows, std::ssize(parts), threads);
  const int width = choose_blocking(problem, 1, std::ssize(parts), kernel, threads).columns;
  const int64_t column_blocks = ceil_div(problem.n, width);
  parallel_for(std::ssize(parts) * column_blocks, threads, [&](int64_t task) {
    const Segment& part = parts[task / column_blocks];
    const int64_t column = task % column_blocks * width;
    const Block result{{0, part.group},
                       part.first_row,
                       column,
                       static_cast<int>(part.rows),
                       part_of(problem.n, column, width)};
    if (part.group == Segment::kNoGroup) return fill_gap(problem, result);
    Operand a = problem.a;
    a.first_row = part.scale_shift;
    compute_block(problem, a, result, kernel, part.rows <= max_streamed_rows);
  });
}

void gemm(const GemmProblem& problem, const Context& context) {
  // Streaming accumulates in a different order from packing, so it is not batch invariant.
  const int max_streamed_rows =
      !context.batch_invariant && can_stream(problem.b, problem.k) ? kMaxStreamedRows : 0;
  if (problem.groups.present())
    return grouped_gemm(problem, context.kernel, context.threads, max_streamed_rows);
  const int threads =
      useful_threads(problem, problem.batch_count() * problem.m, problem.batch_count(), context.threads);
  const Blocking blocking =
      choose_blocking(problem, problem.m, problem.batch_count(), context.kernel, threads);
  const int64_t row_blocks = ceil_div(problem.m, blocking.rows);
  const int64_t column_blocks = ceil_div(problem.n, blocking.columns);
  parallel_for(problem.batch_count() * row_blocks * column_blocks, threads, [&](int64_t task) {
    const int64_t row = task % row_blocks * blocking.rows;
    const int64_t column = task / row_blocks % column_blocks * blocking.columns;
    compute_block(problem, problem.a,
                  {problem.batch_sizes.at(task / row_blocks / column_blocks), row, column,
                   part_of(problem.m, row, blocking.rows), part_of(problem.n, column, blocking.columns)},
                  context.kernel, problem.m <= max_streamed_rows);
  });
}

const Registration<GemmProblem> kGemm({gemm});

}  // namespace
}  // namespace ridgeline::cpu
