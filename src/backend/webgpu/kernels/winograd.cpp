#include "backend/webgpu/kernels/winograd.h"

#include "backend/webgpu/kernels/conv_views.h"
#include "backend/webgpu/kernels/epilogue.h"
#include "backend/webgpu/kernels/gemm.h"
#include "backend/webgpu/kernels/registry.h"

namespace ridgeline::webgpu {
namespace {

constexpr int64_t kPoints = 16;
constexpr int64_t kMostTemporaryBytes = int64_t{256} << 20;

Dtype point_dtype(Dtype dtype) { return dtype == Dtype::kFloat16 ? dtype : Dtype::kFloat32; }

View filters_at(std::byte* data, Dtype weight_dtype, int64_t filters, int64_t channels) {
  return {"out",
          data,
          point_dtype(weight_dtype),
          {4, 4, filters, channels},
          {4 * filters * channels, filters * channels, channels, 1}};
}

void transform_filters(Recorder& recorder, const TransformProblem& problem) {
  const auto& [filters, channels, weight, transformed, frames] = problem;
  const Views views{
      View::of("weight", weight, {filters, 3, 3, channels}).along(3).split({0, -1, -1, -1}),
      filters_at(transformed, weight.dtype, filters, channels).along(3).writing().split({-1, -1, 0, -1})};
  for_each_part(recorder, views, [&](const Part& part) {
    Dispatch(recorder, {"winograd_filters"})
        .array(part.views[0])
        .array(part.views[1])
        .integer("channels", problem.channels)
        .run_items(part.views[0].sizes[0] * ceil_div(problem.channels, 4));
  });
}

const Registration<TransformProblem> kTransform({transform_filters});

}  // namespace

TransformedFilters winograd_filters(Size filters, Size channels, Dtype dtype) {
  return {{4, 4, filters, channels}, point_dtype(dtype)};
}

ConvProblem with_transformed_filters(Recorder& recorder, ConvProblem problem) {
  if (problem.transformed != nullptr) return problem;
  const int64_t channels = problem.windows.channels;
  problem.transformed =
      recorder.temporary("", point_dtype(problem.weight.dtype), {4, 4, problem.filters, channels}).data;
  transform_filters(recorder, {problem.filters, channels, problem.weight, problem.transformed});
  return problem;
}

int64_t winograd_rows_at_once(const Recorder& recorder, const ConvProblem& problem) {
  const int64_t tile_bytes = kPoints * std::max(problem.filters, problem.windows.channels) * 4;
  return std::min(recorder.most_bytes(), kMostTemporaryBytes) /
         (tile_bytes * ceil_div(problem.windows.along_w.output, 2)) * 2;
}

void launch_winograd(Recorder& recorder, const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  Views views = views_of(problem);
  views[kWeight] = views[kWeight].absent();
  // The band has been chosen to fit, so this only makes dense copies of arrays whose strides span too much.
  for (View& view : views) view = view.split({-1, -1, -1, -1});
  for_each_part(recorder, views, [&](const Part& part) {
    const int64_t tiles =
        windows.images * ceil_div(windows.along_h.output, 2) * ceil_div(windows.along_w.output, 2);
    const View inputs =
        recorder.temporary("out", point_dtype(windows.x.dtype), {4, 4, tiles, windows.channels});
    const View points = recorder.temporary("points", Dtype::kFloat32, {4, 4, tiles, problem.filters});

    Dispatch first(recorder, {"winograd_input", "winograd_tiles"});
    add_windows(first, windows)
        .integer("upsample", windows.upsample)
        .integer("channels", windows.channels)
        .array(part.views[kX].along(3))
        .array(inputs.along(3).writing())
        .run_items(tiles * ceil_div(windows.channels, 4));

    const View filters =
        filters_at(problem.transformed, problem.weight.dtype, problem.filters, windows.channels);
    recorder.unforce_kernel();
    run_gemm(recorder, {.m = tiles,
                        .n = problem.filters,
                        .k = windows.channels,
                        .batch_sizes = {4, 4},
                        .a = {inputs.matrix()},
                        .b = {filters.matrix()},
                        .out = points.matrix()});

    Dispatch last(recorder, {"winograd_output", "winograd_tiles", "epilogue", "activation"});
    add_windows(add_epilogue(last, problem.epilogue), windows)
        .integer("channels", problem.filters)
        .array(points.along(3))
        .array(part.views[kBias])
        .array(part.views[kResidual])
        .array(part.views[kOut])
        .run_items(tiles * ceil_div(problem.filters, 4));
  });
}

}  // namespace ridgeline::webgpu
