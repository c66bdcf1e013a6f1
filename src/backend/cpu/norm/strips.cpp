// Group norm on strips of several narrow groups. The loops vectorise over a strip's channels.
#include <algorithm>
#include <array>

#include "backend/cpu/activation.h"
#include "backend/cpu/norm/norm.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectorised.h"
#include "core/arithmetic.h"
#include "core/moments.h"

namespace ridgeline::cpu {
namespace {

constexpr int kMaxStripChannels = 256;
constexpr int kChunkPixels = 16;
constexpr int64_t kValuesPerThread = 1 << 15;
static_assert(kWideGroup <= kMaxStripChannels);

struct alignas(64) Pixel : std::array<float, kMaxStripChannels> {};

class Strip {
 public:
  Strip(const GroupNormProblem& problem, int64_t image, int64_t first_group, int groups)
      : problem_(problem),
        group_width_(static_cast<int>(problem.channels)),
        width_(groups * group_width_),
        first_pixel_{{image, 0}, 0, first_group * group_width_, 1, width_} {}

  void measure() {
    for_each_chunk([&](const Block& block) {
      // Distances from the first pixel are small even where the mean is large.
      Pixel origins;
      std::copy_n(values_.begin(), width_, origins.begin());
      const Pixel sums = sums_of(block, [&](float value, int i) { return value - origins[i]; });
      Pixel shifts;
      for (int i = 0; i < width_; ++i) shifts[i] = sums[i] / static_cast<float>(block.rows);
      const Pixel m2 = sums_of(block, [&](float value, int i) {
        const float distance = value - origins[i] - shifts[i];
        return distance * distance;
      });
      for (int i = 0; i < width_; ++i)
        by_channel_[i].add({static_cast<double>(block.rows), double{origins[i]} + shifts[i], m2[i]});
    });
  }

  void write() {
    Pixel means;
    Pixel weights = factors(problem_.weight, 1);
    const Pixel biases = factors(problem_.bias, 0);
    for (int first = 0; first < width_; first += group_width_) {
      Moments<double> group{};
      for (int i = first; i < first + group_width_; ++i) group.add(by_channel_[i]);
      const float factor = group.inverse_deviation(problem_.epsilon);
      for (int i = first; i < first + group_width_; ++i) {
        means[i] = static_cast<float>(group.mean);
        weights[i] *= factor;
      }
    }
    for_each_chunk([&](const Block& block) {
      vectorised([&] {
        for (int first = 0; first < block.rows * width_; first += width_) {
          for (int i = 0; i < width_; ++i)
            values_[first + i] = (values_[first + i] - means[i]) * weights[i] + biases[i];
        }
      });
      activate(problem_.activation, values_.data(), block.rows * width_);
      store_rows(problem_.out, block, values_.data(), width_);
    });
  }

 private:
  int rows_from(int64_t pixel) const {
    return static_cast<int>(std::min<int64_t>(kChunkPixels, problem_.pixels - pixel));
  }

  // Loads each chunk of pixels into values_, and calls visit(block).
  template <class Visit>
  void for_each_chunk(Visit&& visit) {
    for (Block block = first_pixel_; block.first_row < problem_.pixels; block.first_row += kChunkPixels) {
      block.rows = rows_from(block.first_row);
      pack_rows(problem_.x, block, values_.data(), width_);
      // The hardware prefetcher does not follow rows that are this short and far apart.
      const int64_t next = block.first_row + block.rows;
      prefetch(problem_.x, {block.batch, next, block.first_column, rows_from(next), width_});
      visit(block);
    }
  }

  template <class Term>
  Pixel sums_of(const Block& block, Term&& term) const {
    Pixel sums{};
    vectorised([&] {
      for (int first = 0; first < block.rows * width_; first += width_) {
        for (int i = 0; i < width_; ++i) sums[i] += term(values_[first + i], i);
      }
    });
    return sums;
  }

  Pixel factors(const Matrix& given, float otherwise) const {
    Pixel values;
    values.fill(otherwise);
    if (given.present()) pack_rows(given, first_pixel_, values.data(), 0);
    return values;
  }

  const GroupNormProblem& problem_;
  int group_width_;
  int width_;
  Block first_pixel_;
  std::array<Moments<double>, kMaxStripChannels> by_channel_{};
  alignas(64) std::array<float, size_t{kChunkPixels} * kMaxStripChannels> values_;
};

}  // namespace

void group_norm_in_strips(const GroupNormProblem& problem, int threads) {
  const int64_t values = problem.images * problem.pixels * problem.groups * problem.channels;
  threads = static_cast<int>(std::clamp<int64_t>(values / kValuesPerThread, 1, threads));
  // Wide strips read memory faster. No result's bits depend on the strip's width.
  const int64_t wanted = std::max(ceil_div(problem.groups, kMaxStripChannels / problem.channels),
                                  ceil_div(int64_t{threads}, problem.images));
  const int64_t groups = ceil_div(problem.groups, wanted);
  const int64_t strips = ceil_div(problem.groups, groups);
  parallel_for(problem.images * strips, threads, [&](int64_t index) {
    const int64_t first = index % strips * groups;
    Strip strip(problem, index / strips, first, static_cast<int>(std::min(groups, problem.groups - first)));
    strip.measure();
    strip.write();
  });
}

}  // namespace ridgeline::cpu
