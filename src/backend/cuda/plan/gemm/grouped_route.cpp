#include "backend/cuda/plan/gemm/grouped_route.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/plan/gemm/grouped_scheduler.h"

namespace ridgeline {
namespace {

int64_t most_rows(const GemmProblem& problem) {
  return problem.m * (problem.groups.layout == GroupLayout::kSizes ? problem.groups.count : 1);
}

}  // namespace

bool fits_grouped_scheduler(const GemmProblem& problem) {
  const Groups& groups = problem.groups;
  constexpr int64_t kLongest = GroupedScheduler::kMostSteps / 4;
  if (groups.count == 0 || std::max({problem.m, problem.n, problem.k, groups.count, groups.alignment,
                                     groups.padded_scale_rows, problem.a_rows()}) > kLongest)
    return false;
  // A gather counts bytes from one row to the next in 32 bits.
  if (groups.gathers() && problem.a.values.row_stride > kLongest) return false;
  constexpr int kLowestTile = 8;
  constexpr int kNarrowestTile = 32;
  const int64_t row_tiles = most_rows(problem) / kLowestTile + groups.segment_count(problem.m);
  return row_tiles < GroupedScheduler::kMostSteps / ceil_div(problem.n, kNarrowestTile);
}

bool suits_groups(const GemmProblem& problem, const Arithmetic& arithmetic) {
  if (arithmetic.dtype == Dtype::kFloat32 || arithmetic.b != Staging::kInPlace) return false;
  // Only the kernel knows which rows padded scales belong to.
  if (problem.groups.padded_scale_rows > 0 && arithmetic.a >= Staging::kApplyScales) return false;
  const auto major = tma_major(problem.b.values, problem.n, problem.k);
  if (problem.gated() && tma_major(problem.b_up.values, problem.n, problem.k) != major) return false;
  return major == Major::kK || (major == Major::kMn && !problem.quantized());
}

void assume_groups(const GemmProblem& problem, GemmShape& shape) {
  const Groups& groups = problem.groups;
  const int64_t rows =
      groups.expected_rows > 0 ? std::min(groups.expected_rows, most_rows(problem)) : most_rows(problem);
  // In these layouts, each group that has any row takes up a multiple of the alignment.
  const bool pads = groups.layout == GroupLayout::kRowIds || groups.layout == GroupLayout::kAlignedEnds;
  shape.batch_inner = static_cast<int>(std::min(ceil_div(rows, pads ? groups.alignment : 1), groups.count));
  shape.m = static_cast<int>(ceil_div(rows, shape.batch_inner));
  if (groups.expected_rows > 0) {
    // Rows are then routed at random. Some groups get none, and a tile should have room for more than the
    // mean.
    const auto count = static_cast<double>(groups.count);
    const double touched = std::ceil(count * (1 - std::exp(-static_cast<double>(rows) / count)));
    const double mean = static_cast<double>(rows) / touched;
    shape.batch_inner = static_cast<int>(touched);
    shape.m = static_cast<int>(std::min<double>(std::round(mean + std::sqrt(mean - mean / touched)),
                                                static_cast<double>(problem.m)));
  }
  shape.role = Role::kGrouped;
}

RowSource row_source(const GemmProblem& problem, const GemmShape& shape) {
  if (!problem.groups.gathers()) return RowSource::kInOrder;
  // Gathering slows a tall tile by about a quarter. Copying the rows once costs about as much as gathering
  // them for four tiles.
  constexpr int kTallRows = 96;
  constexpr int kWideColumns = 1024;
  const bool pays = shape.family != Family::kSwapped && shape.m >= kTallRows &&
                    problem.n * (problem.gated() ? 2 : 1) >= kWideColumns;
  return pays && problem.k * size_of(shape.dtype) % 16 == 0 ? RowSource::kCopied : RowSource::kGathered;
}

int large_group_rows(const GemmShape& shape) {
  constexpr int kFewestRows = 96;
  constexpr int kMostRows = 512;
  constexpr double kLeastMixedBytes = 1e8;  // In bytes of weights. With fewer, a block has too few steps.
  const bool mixes = shape.batch_inner > 2 && shape.m >= kFewestRows && shape.m < kMostRows &&
                     shape.b_bytes() * shape.batch_inner > kLeastMixedBytes;
  return mixes ? 2 * shape.m : GroupedScheduler::kMostSteps;
}

}  // namespace ridgeline
