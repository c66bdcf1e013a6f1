// The convolution epilogue of a thread that holds one vector of output channels for four pixels of an image.
#pragma once

#include "backend/cuda/common/quantize/packed_vector.cuh"
#include "backend/cuda/plan/conv/compact.h"
#include "backend/cuda/plan/conv/patches.h"

namespace ridgeline::gpu {

inline constexpr int kVectorPixels = 4;
static_assert(kVectorPixels == kStripRows);
using PixelVectors = VectorValues[kVectorPixels];

class VectorEpilogue {
 public:
  explicit VectorEpilogue(const ConvProblem& problem)
      : epilogue_(problem.epilogue),
        out_(problem.out),
        compact_out_(problem.out),
        compact_residual_(problem.epilogue.residual),
        height_(static_cast<int>(problem.windows.along_h.output)),
        width_(static_cast<int>(problem.windows.along_w.output)),
        filters_(static_cast<int>(problem.windows.groups * problem.filters)),
        whole_(is_whole(out_, problem) && is_whole(epilogue_.residual, problem)),
        whole_bias_(is_whole(epilogue_.bias, problem)) {}

  RL_DEVICE int filters() const { return filters_; }

  // Applies the epilogue and stores the pixels. They lie on consecutive image rows, kW to a row and kSpacing
  // apart. Pixels outside the result are skipped.
  template <Dtype kDtype, int kW, int kSpacing = 1>
  RL_DEVICE void finish(PixelPlace first, int filter, PixelVectors& acc) const {
    using Packed = PackedVector<kDtype>;
    const auto y_of = [&](int pixel) { return first.y + pixel / kW; };
    const auto x_of = [&](int pixel) { return first.x + pixel % kW * kSpacing; };
    const auto inside = [&](int pixel) { return y_of(pixel) < height_ && x_of(pixel) < width_; };
    const auto span_of = [&](int pixel) {
      return VectorSpan{
          {first.image, y_of(pixel)}, x_of(pixel), filter, min(kVectorValues, filters_ - filter)};
    };
    const auto address_in = [&](const CompactImages& images, int pixel) {
      return images.image(first.image) + images.offset(y_of(pixel), x_of(pixel), filter);
    };
    if (!inside(0) || filter >= filters_) return;

    if (epilogue_.bias.present()) add_bias<kDtype>(span_of(0), acc);
    visit_activation<ptx::FastMath>(epilogue_.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kVectorPixels * kVectorValues; ++i)
        acc[i / kVectorValues][i % kVectorValues] = function(acc[i / kVectorValues][i % kVectorValues]);
    });
    if (!whole_) [[unlikely]]
      return store_in_any_layout<kDtype>(inside, span_of, acc);
    if (epilogue_.residual.present()) {
      Packed residuals[kVectorPixels];
#pragma unroll
      for (int pixel = 0; pixel < kVectorPixels; ++pixel)
        residuals[pixel] = Packed::at(address_in(compact_residual_, pixel), inside(pixel));
#pragma unroll
      for (int pixel = 0; pixel < kVectorPixels; ++pixel) add_residual(acc[pixel], residuals[pixel]);
    }
#pragma unroll
    for (int pixel = 0; pixel < kVectorPixels; ++pixel) {
      const Packed packed = Packed::rounded(acc[pixel]);
      std::byte* address = address_in(compact_out_, pixel);
      if (inside(pixel)) packed.store(address);
    }
  }

 private:
  // Whether every vector of `results` is aligned, has x's type, and lies at a 32-bit offset in its image.
  bool is_whole(const Matrix& results, const ConvProblem& problem) const {
    return filters_ % kVectorValues == 0 && has_whole_vectors(results, problem.windows.x.dtype) &&
           CompactImages::suit(results, height_, width_, filters_);
  }

  template <class Terms>
  RL_DEVICE static void add(VectorValues& acc, const Terms& terms) {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) acc[i] += terms[i];
  }

  template <class Terms>
  RL_DEVICE void add_residual(VectorValues& acc, const Terms& terms) const {
    add(acc, terms);
    if (!epilogue_.relu_after_residual) return;
#pragma unroll
    for (float& sum : acc) sum = ptx::FastMath::at_least(sum, 0.0F);
  }

  template <Dtype kDtype>
  RL_DEVICE void add_bias(const VectorSpan& span, PixelVectors& acc) const {
    const Matrix& bias = epilogue_.bias;
    VectorValues values;
    if (whole_bias_) [[likely]] {
      const auto packed = PackedVector<kDtype>::at(
          bias.data + (span.batch.outer * bias.batch_strides.outer + span.column) * size_of(kDtype));
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) values[i] = packed[i];
    } else {
      load_vector(bias, span, values);
    }
#pragma unroll
    for (VectorValues& pixel : acc) add(pixel, values);
  }

  // The loop stays rolled to keep the code short, so each iteration shifts the next pixel's accumulators to
  // acc[0].
  template <Dtype kDtype, class Inside, class SpanOf>
  RL_DEVICE void store_in_any_layout(const Inside& inside, const SpanOf& span_of, PixelVectors& acc) const {
    Matrix out = out_;
    out.dtype = kDtype;
#pragma unroll 1
    for (int pixel = 0; pixel < kVectorPixels; ++pixel) {
      if (inside(pixel)) {
        if (epilogue_.residual.present()) {
          VectorValues residual;
          load_vector(epilogue_.residual, span_of(pixel), residual);
          add_residual(acc[0], residual);
        }
        store_vector(out, span_of(pixel), acc[0]);
      }
#pragma unroll
      for (int i = kVectorValues; i < kVectorPixels * kVectorValues; ++i)
        acc[i / kVectorValues - 1][i % kVectorValues] = acc[i / kVectorValues][i % kVectorValues];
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
