// The CPU's layer norm, RMS norm and group norm, one row or one group at a time.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "backend/cpu/activation.h"
#include "backend/cpu/norm/norm.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "core/arithmetic.h"
#include "core/moments.h"

namespace ridgeline::cpu {
namespace {

constexpr int kChunk = 2048;
constexpr int64_t kValuesPerTask = 1 << 15;
static_assert(kChunk % RowNormProblem::kScaleColumns == 0);

struct alignas(64) Chunk : std::array<float, kChunk> {};

// A row or a group: the values that share one mean and variance.
struct Region {
  BatchIndex batch;
  int64_t first_row;
  int64_t first_column;
  int64_t rows;
  int64_t columns;

  template <class Visit>
  void for_each_chunk(Visit&& visit) const {
    const int64_t width = std::min<int64_t>(columns, kChunk);
    const int64_t height = kChunk / width;
    for (int64_t row = 0; row < rows; row += height) {
      for (int64_t column = 0; column < columns; column += width) {
        visit(Block{batch, first_row + row, first_column + column,
                    static_cast<int>(std::min(height, rows - row)),
                    static_cast<int>(std::min(width, columns - column))});
      }
    }
  }
};

// Sums term(value) in enough independent chains to fill several vectors, which hides the additions' latency.
template <class Term>
double sum_of(const Chunk& values, int count, Term&& term) {
  constexpr int kChains = 64;
  double sum = 0;
  vectorised([&, count, term] {
    std::array<float, kChains> chains{};
    const float* next = values.data();
    for (int left = count / kChains; left > 0; --left, next += kChains) {
      for (int i = 0; i < kChains; ++i) chains[i] += term(next[i]);
    }
    for (int i = 0; i < count % kChains; ++i) chains[i] += term(next[i]);
    std::array<float, 16> folded;
#pragma GCC unroll 1
    for (int i = 0; i < 16; ++i) folded[i] = (chains[i] + chains[i + 16]) + (chains[i + 32] + chains[i + 48]);
    for (int i = 0; i < 4; ++i) sum += (folded[i] + folded[i + 4]) + (folded[i + 8] + folded[i + 12]);
  });
  return sum;
}

Moments<double> moments_of(const Chunk& values, int count, RowStatistic statistic) {
  const auto size = static_cast<double>(count);
  if (statistic == RowStatistic::kMeanSquare)
    return {size, 0, sum_of(values, count, [](float value) { return value * value; })};
  const auto rough = static_cast<float>(sum_of(values, count, [](float value) { return value; }) / size);
  const double shift = sum_of(values, count, [=](float value) { return value - rough; }) / size;
  const auto mean = static_cast<float>(rough + shift);
  return {size, rough + shift,
          sum_of(values, count, [=](float value) { return (value - mean) * (value - mean); })};
}

void load(const RowNormProblem& problem, const Block& block, Chunk& values) {
  pack_rows(problem.x, block, values.data(), block.columns);
  if (!problem.residual.present()) return;
  Chunk residual;
  pack_rows(problem.residual, block, residual.data(), block.columns);
  visit_dtype(problem.sum.dtype, [&](auto type) {
    for (int i = 0; i < block.rows * block.columns; ++i)
      values[i] = upcast(round_to(values[i] + residual[i], type.kValue), type.kValue);
  });
}

// Caches a chunk of the weight or the bias, which the next row often needs again.
class Factors {
 public:
  Factors(const Matrix& given, float otherwise) : given_(given) {
    if (!given.present()) values_.fill(otherwise);
  }

  const Chunk& of(const Block& block) {
    if (!given_.present()) return values_;
    const Key key{given_.address(block.batch, block.first_row, block.first_column), block.rows,
                  block.columns};
    if (std::exchange(held_, key) != key) pack_rows(given_, block, values_.data(), block.columns);
    return values_;
  }

 private:
  using Key = std::tuple<const std::byte*, int, int>;

  const Matrix& given_;
  Key held_;
  Chunk values_;
};

void store_quantized(const RowNormProblem& problem, const Block& row, const Chunk& values) {
  constexpr int kColumns = RowNormProblem::kScaleColumns;
  for (int first = 0; first < row.columns; first += kColumns) {
    const int end = std::min(first + kColumns, row.columns);
    uint32_t amax = 0;
    for (int i = first; i < end; ++i) amax = std::max(amax, magnitude_bits(values[i]));
    const BlockScale block = RowNormProblem::scale_rule().choose(amax, 1.0F);
    write_at(problem.out_scales.address(row.batch, row.first_row, (row.first_column + first) / kColumns),
             block.scale);
    for (int i = first; i < end; ++i) {
      write_at(problem.out.address(row.batch, row.first_row, row.first_column + i),
               static_cast<uint8_t>(block.valid() ? E4m3::round(values[i] * block.multiplier) : 0));
    }
  }
}

void normalize(const RowNormProblem& problem, const Region& region, Factors& weight, Factors& bias) {
  Chunk values;
  float mean = 0;
  float factor = 1;
  if (problem.statistic != RowStatistic::kNone) {
    Moments<double> moments{};
    region.for_each_chunk([&](const Block& block) {
      load(problem, block, values);
      // Prefetch here, since memory would otherwise be idle while the moments are computed.
      prefetch(problem.out, block);
      prefetch(problem.x,
               {block.batch, block.first_row + block.rows, block.first_column, block.rows, block.columns});
      moments.add(moments_of(values, block.rows * block.columns, problem.statistic));
    });
    mean = static_cast<float>(moments.mean);
    factor = moments.inverse_deviation(problem.epsilon);
    if (problem.least_variance > 0) factor = std::min(factor, 1 / std::sqrt(problem.least_variance));
  }
  const bool loaded = problem.statistic != RowStatistic::kNone && region.rows * region.columns <= kChunk;
  region.for_each_chunk([&](const Block& block) {
    const int count = block.rows * block.columns;
    if (!loaded) load(problem, block, values);
    if (problem.sum.present()) store_rows(problem.sum, block, values.data(), block.columns);
    const Chunk& weights = weight.of(block);
    const Chunk& biases = bias.of(block);
    vectorised([&, count, mean, factor, offset = problem.with_offset(-0.0F)] {
      for (int i = 0; i < count; ++i)
        values[i] = (values[i] - mean) * factor * (weights[i] + offset) + biases[i];
    });
    activate(problem.activation, values.data(), count);
    if (problem.out_scales.present()) return store_quantized(problem, block, values);
    store_rows(problem.out, block, values.data(), block.columns);
  });
}

// Normalises region_at(0) to region_at(regions - 1). The sizes in `problem` are not used.
template <class RegionAt>
void normalize_all(const RowNormProblem& problem, int64_t regions, int threads, RegionAt&& region_at) {
  const int64_t per_task = ceil_div(kValuesPerTask, region_at(0).rows * region_at(0).columns);
  parallel_for(ceil_div(regions, per_task), threads, [&](int64_t task) {
    Factors weight(problem.weight, 1);
    Factors bias(problem.bias, -0.0F);  // Adding -0 keeps the sign of a zero.
    for (int64_t index = task * per_task; index < std::min(regions, (task + 1) * per_task); ++index)
      normalize(problem, region_at(index), weight, bias);
  });
}

void row_norm(const RowNormProblem& problem, const Context& context) {
  normalize_all(problem, problem.all_rows(), context.threads, [&](int64_t index) {
    const auto [batch, row] = problem.place_of(index);
    return Region{batch, row, 0, 1, problem.columns};
  });
}

void group_norm(const GroupNormProblem& problem, const Context& context) {
  const bool planes = problem.x.row_stride == 1;
  if (!planes && problem.channels < kWideGroup) return group_norm_in_strips(problem, context.threads);
  const auto oriented = [&](const Matrix& matrix) { return planes ? matrix.transposed() : matrix; };
  const RowNormProblem arrays{.epsilon = problem.epsilon,
                              .activation = problem.activation,
                              .x = oriented(problem.x),
                              .weight = oriented(problem.weight),
                              .bias = oriented(problem.bias),
                              .out = oriented(problem.out)};
  normalize_all(arrays, problem.images * problem.groups, context.threads, [&](int64_t index) {
    const BatchIndex image{index / problem.groups, 0};
    const int64_t channel = index % problem.groups * problem.channels;
    return planes ? Region{image, channel, 0, problem.channels, problem.pixels}
                  : Region{image, 0, channel, problem.pixels, problem.channels};
  });
}

const Registration<RowNormProblem> kRowNorm({row_norm});
const Registration<GroupNormProblem> kGroupNorm({group_norm});

}  // namespace
}  // namespace ridgeline::cpu
