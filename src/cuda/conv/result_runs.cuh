// The epilogue of a thread that holds one run of filters on four pixels of an image.
#pragma once

#include "cuda/quantize/packed_run.cuh"
#include "plan/conv/compact.h"
#include "plan/conv/gpu_plan.h"

namespace ridgeline::gpu {

inline constexpr int kRunPixels = 4;
static_assert(kRunPixels == kStripRows);
using PixelRuns = RunValues[kRunPixels];

class ResultRuns {
 public:
  explicit ResultRuns(const ConvProblem& problem)
      : epilogue_(problem.epilogue),
        out_(problem.out),
        compact_out_(problem.out),
        compact_residual_(problem.epilogue.residual),
        height_(static_cast<int>(problem.windows.down.output)),
        width_(static_cast<int>(problem.windows.across.output)),
        filters_(static_cast<int>(problem.windows.groups * problem.filters)),
        whole_(is_whole(out_, problem) && is_whole(epilogue_.residual, problem)),
        whole_bias_(is_whole(epilogue_.bias, problem)) {}

  RL_DEVICE int filters() const { return filters_; }

  // The pixels lie kAcross to a line and kSpacing apart, on consecutive lines. Those outside the result are
  // passed over.
  template <Dtype kDtype, int kAcross, int kSpacing = 1>
  RL_DEVICE void finish(PixelPlace first, int filter, PixelRuns& sums) const {
    using Packed = PackedRun<kDtype>;
    const auto y_of = [&](int pixel) { return first.y + pixel / kAcross; };
    const auto x_of = [&](int pixel) { return first.x + pixel % kAcross * kSpacing; };
    const auto inside = [&](int pixel) { return y_of(pixel) < height_ && x_of(pixel) < width_; };
    const auto run_of = [&](int pixel) {
      return Run{{first.image, y_of(pixel)}, x_of(pixel), filter, min(kRunValues, filters_ - filter)};
    };
    const auto address_in = [&](const CompactImages& images, int pixel) {
      return images.image(first.image) + images.offset(y_of(pixel), x_of(pixel), filter);
    };
    if (!inside(0) || filter >= filters_) return;

    if (epilogue_.bias.present()) add_bias<kDtype>(run_of(0), sums);
    visit_activation<ptx::FastMath>(epilogue_.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kRunPixels * kRunValues; ++i)
        sums[i / kRunValues][i % kRunValues] = function(sums[i / kRunValues][i % kRunValues]);
    });
    if (!whole_) [[unlikely]]
      return store_in_any_layout<kDtype>(inside, run_of, sums);
    if (epilogue_.residual.present()) {
      Packed residuals[kRunPixels];
#pragma unroll
      for (int pixel = 0; pixel < kRunPixels; ++pixel)
        residuals[pixel] = Packed::at(address_in(compact_residual_, pixel), inside(pixel));
#pragma unroll
      for (int pixel = 0; pixel < kRunPixels; ++pixel) add_residual(sums[pixel], residuals[pixel]);
    }
#pragma unroll
    for (int pixel = 0; pixel < kRunPixels; ++pixel) {
      const Packed run = Packed::rounded(sums[pixel]);
      std::byte* address = address_in(compact_out_, pixel);
      if (inside(pixel)) run.store(address);
    }
  }

 private:
  // Whether each of its runs is an aligned vector of x's type, at a compact offset.
  bool is_whole(const Matrix& results, const ConvProblem& problem) const {
    return filters_ % kRunValues == 0 && has_whole_runs(results, problem.windows.x.dtype) &&
           CompactImages::suit(results, height_, width_, filters_);
  }

  template <class Terms>
  RL_DEVICE static void add(RunValues& sums, const Terms& terms) {
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) sums[i] += terms[i];
  }

  template <class Terms>
  RL_DEVICE void add_residual(RunValues& sums, const Terms& terms) const {
    add(sums, terms);
    if (!epilogue_.relu_after_residual) return;
#pragma unroll
    for (float& sum : sums) sum = ptx::FastMath::at_least(sum, 0.0F);
  }

  template <Dtype kDtype>
  RL_DEVICE void add_bias(const Run& run, PixelRuns& sums) const {
    const Matrix& bias = epilogue_.bias;
    RunValues values;
    if (whole_bias_) [[likely]] {
      const auto packed = PackedRun<kDtype>::at(
          bias.data + (run.batch.outer * bias.batch_strides.outer + run.column) * size_of(kDtype));
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) values[i] = packed[i];
    } else {
      load_run(bias, run, values);
    }
#pragma unroll
    for (RunValues& pixel : sums) add(pixel, values);
  }

  // Rolled, to keep the code short: each turn moves the next pixel's sums to the front.
  template <Dtype kDtype, class Inside, class RunOf>
  RL_DEVICE void store_in_any_layout(const Inside& inside, const RunOf& run_of, PixelRuns& sums) const {
    Matrix out = out_;
    out.dtype = kDtype;
#pragma unroll 1
    for (int pixel = 0; pixel < kRunPixels; ++pixel) {
      if (inside(pixel)) {
        if (epilogue_.residual.present()) {
          RunValues residual;
          load_run(epilogue_.residual, run_of(pixel), residual);
          add_residual(sums[0], residual);
        }
        store_run(out, run_of(pixel), sums[0]);
      }
#pragma unroll
      for (int i = kRunValues; i < kRunPixels * kRunValues; ++i)
        sums[i / kRunValues - 1][i % kRunValues] = sums[i / kRunValues][i % kRunValues];
    }
  }

  Epilogue epilogue_;
  Matrix out_;
  CompactImages compact_out_;
  CompactImages compact_residual_;
  int height_;
  int width_;
  int filters_;
  bool whole_;
  bool whole_bias_;
};

}  // namespace ridgeline::gpu
