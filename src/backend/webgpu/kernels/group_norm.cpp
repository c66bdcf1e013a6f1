// Group norm in three steps: the moments of slices of each channel, their merge for each group, and the
// result.
#include <cstdlib>

#include "backend/webgpu/kernels/epilogue.h"
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/rows.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/norm/problem.h"

namespace ridgeline::webgpu {
namespace {

enum Axis : uint8_t { kImage, kPixel, kChannel };

constexpr int64_t kPixelsPerSlice = 16;
constexpr int64_t kMostSlices = 512;
constexpr int64_t kMomentBytes = 16;

bool is_channels_last(const View& images) {
  return images.sizes[2] == 1 || std::abs(images.strides[3]) < std::abs(images.strides[2]);
}

View transposed(View view) {
  std::swap(view.sizes[2], view.sizes[3]);
  std::swap(view.strides[2], view.strides[3]);
  std::swap(view.split_with[2], view.split_with[3]);
  return view;
}

void find_moments(Recorder& recorder, const View& x, const View& moments) {
  const bool channels_last = is_channels_last(x);
  const Views views{x.along(channels_last ? 3 : 2).split({kImage, -1, -1, kChannel}),
                    moments.writing().along(3).split({kImage, -1, kChannel, -1})};
  for_each_part(recorder, views, [&](const Part& part) {
    const auto [images, unused, pixels, channels] = part.views[0].sizes;
    const int64_t slices = moments.sizes[1];
    Dispatch(recorder, {"group_norm_moments"})
        .constant("CHANNELS_LAST", channels_last ? 1 : 0)
        .array(part.views[0])
        .array(part.views[1])
        .integer("pixels", pixels)
        .integer("channels", channels)
        .integer("slices", slices)
        .run_items(images * (channels_last ? slices * ceil_div(channels, 4) : slices / 4 * channels));
  });
}

void normalise(Recorder& recorder, const GroupNormProblem& problem, const View& x, const View& out,
               const View& statistics) {
  const bool channels_last = is_channels_last(out);
  const auto oriented = [&](const View& view) {
    const View split = view.split({kImage, -1, kPixel, kChannel});
    return (channels_last ? split : transposed(split)).along(3);
  };
  const auto factors = [&](const char* name, const Matrix& matrix) {
    return View::of(name, matrix, {1, 1, 1, x.sizes[3]}).split({-1, -1, -1, kChannel});
  };
  const Views views{oriented(x), oriented(out).writing(), statistics.split({kImage, -1, -1, -1}),
                    factors("weight", problem.weight), factors("bias", problem.bias)};
  for_each_part(recorder, views, [&](const Part& part) {
    Dispatch dispatch(recorder, {"group_norm_apply", "elements", "activation"});
    for (const View& view : part.views) dispatch.array(view);
    add_activation(dispatch, problem.activation)
        .constant("CHANNELS_LAST", channels_last ? 1 : 0)
        .integer("first_channel", part.first[kChannel])
        .integer("group_channels", problem.channels);
    run_elements(dispatch, part.views[0].sizes);
  });
}

void run(Recorder& recorder, const GroupNormProblem& problem) {
  const int64_t channels = problem.groups * problem.channels;
  const Extents sizes{problem.images, 1, problem.pixels, channels};
  // An image that is larger than a binding is read in bands of pixels, each of which has slices of its own.
  const int64_t band =
      std::max<int64_t>(recorder.most_bytes() / (channels * size_of(problem.x.dtype)) / 4 * 4, 4);
  const int64_t bands = ceil_div(problem.pixels, band);
  const int64_t most_slices =
      std::min(kMostSlices, recorder.most_bytes() / (channels * kMomentBytes)) / bands;
  const int64_t slices =
      std::max<int64_t>(std::min(problem.pixels / kPixelsPerSlice, most_slices) / 4 * 4, 4);
  const int64_t images_at_once =
      std::max<int64_t>(recorder.most_bytes() / (bands * slices * channels * kMomentBytes), 1);

  for (int64_t image = 0; image < problem.images; image += images_at_once) {
    const Recorder::Scope scope(recorder);
    const int64_t images = std::min(images_at_once, problem.images - image);
    const View x = View::of("x", problem.x, sizes).sliced(0, image, images);
    const View moments =
        recorder.temporary("moments", Dtype::kFloat32, {images, bands * slices, channels, 4});
    const View statistics = recorder.temporary("statistics", Dtype::kFloat32, {images, 1, problem.groups, 2});
    for (int64_t i = 0; i < bands; ++i) {
      find_moments(recorder, x.sliced(2, i * band, std::min(band, problem.pixels - i * band)),
                   moments.sliced(1, i * slices, slices));
    }
    Dispatch merge(recorder, {"group_norm_merge", "rows"});
    merge.array(moments.along(3))
        .array(statistics.writing())
        .integer("group_channels", problem.channels)
        .real("count", static_cast<float>(problem.pixels * problem.channels))
        .real("epsilon", problem.epsilon);
    run_rows(merge, {images, 1, problem.groups, bands * slices * problem.channels}, 2);
    normalise(recorder, problem, x, View::of("out", problem.out, sizes).sliced(0, image, images), statistics);
  }
}

const Registration<GroupNormProblem> kGroupNorm({run});

}  // namespace
}  // namespace ridgeline::webgpu
