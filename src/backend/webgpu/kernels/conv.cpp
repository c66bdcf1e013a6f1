// Convolution: the choice of algorithm, the implicit GEMM, and the bands into which large images are cut.
#include <algorithm>

#include "backend/webgpu/kernels/conv_views.h"
#include "backend/webgpu/kernels/gemm_launch.h"
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/winograd.h"

namespace ridgeline::webgpu {
namespace {

enum class Route : uint8_t { kImplicitGemm, kDirect, kWinograd };

// With fewer filters in each group, most of a GEMM's tile would be empty.
constexpr int64_t kLeastGemmFilters = 8;
// With fewer pixels in an image, Winograd's GEMMs are too short to gain.
constexpr int64_t kLeastWinogradPixels = 64;

bool uses_matrices(const Recorder& recorder, const ConvProblem& problem) {
  return can_use_matrices(recorder.capabilities(), problem.weight.dtype == Dtype::kFloat16);
}

bool suits_winograd(const ConvProblem& problem) {
  return problem.windows.suit_winograd() && problem.windows.groups == 1 && problem.windows.channels > 0;
}

// The choice does not depend on the number of images, so neither do an image's bits.
Route route_of(const Recorder& recorder, const ConvProblem& problem) {
  const std::string_view forced = recorder.options().kernel;
  if (forced == "direct") return Route::kDirect;
  if (suits_winograd(problem) &&
      (forced == "winograd" || (forced.empty() && problem.algorithm == ConvAlgorithm::kWinograd)))
    return Route::kWinograd;
  if (!forced.empty()) return Route::kImplicitGemm;
  if (suits_winograd(problem) && problem.algorithm == ConvAlgorithm::kAuto &&
      problem.transformed != nullptr && !uses_matrices(recorder, problem) &&
      problem.windows.per_image() >= kLeastWinogradPixels)
    return Route::kWinograd;
  return problem.windows.groups > 1 && problem.filters < kLeastGemmFilters ? Route::kDirect
                                                                           : Route::kImplicitGemm;
}

Gemm gemm_of(const ConvProblem& problem, const Views& views, int vector_width) {
  const Windows& windows = problem.windows;
  const int64_t filters = views[kOut].sizes[3] / windows.groups;
  const int64_t padded_channels = round_up(windows.channels, vector_width);
  // A vector of results must not reach into the next group.
  const int result_axis = filters % 4 == 0 ? 3 : -1;
  const auto describe = [&windows, padded_channels](Dispatch& dispatch) {
    add_windows(dispatch, windows)
        .constant("UPSAMPLE", windows.upsample)
        .integer("groups", windows.groups)
        .integer("channels", windows.channels)
        .integer("padded_channels", std::max<int64_t>(padded_channels, 1))
        .integer("filter_width", windows.along_w.filter_size)
        .integer("stride_h", windows.along_h.stride)
        .integer("stride_w", windows.along_w.stride)
        .integer("dilation_h", windows.along_h.dilation)
        .integer("dilation_w", windows.along_w.dilation);
  };
  return {.sizes = {windows.groups, views[kOut].sizes[0] * windows.per_image(), filters,
                    windows.filter_area() * padded_channels, false, problem.weight.dtype == Dtype::kFloat16},
          .a = views[kX],
          .b = views[kWeight],
          .bias = views[kBias].along(result_axis),
          .residual = views[kResidual].along(result_axis),
          .out = views[kOut].along(result_axis),
          .epilogue = problem.epilogue,
          .k_period = windows.channels,
          .operands = "conv_operands",
          .describe = describe};
}

Gemm implicit_gemm_of(const Recorder& recorder, const ConvProblem& problem, const Views& views) {
  return gemm_of(problem, views, uses_matrices(recorder, problem) ? 8 : 4);
}

void launch_direct(Recorder& recorder, const ConvProblem& problem, const Views& views) {
  Gemm gemm = gemm_of(problem, views, 4);
  gemm.bias = views[kBias];
  gemm.residual = views[kResidual];
  gemm.out = views[kOut];
  Dispatch dispatch(recorder, {"conv_direct", "conv_operands", "epilogue", "activation"});
  add_operands(dispatch, gemm, 4);
  dispatch.run_items(gemm.sizes.m * ceil_div(gemm.out.sizes[3], 4));
}

// The same convolution for some rows of some images, with x cut down to the rows that those read.
ConvProblem band_of(ConvProblem problem, int64_t first_image, int64_t images, int64_t first_row,
                    int64_t rows) {
  Windows& windows = problem.windows;
  WindowAxis& axis = windows.along_h;
  const auto stored_row = [&](int64_t window, int64_t filter_index) {
    return std::clamp<int64_t>(axis.position(window, filter_index), 0, std::max<int64_t>(axis.input - 1, 0)) /
           windows.upsample;
  };
  const int64_t top = stored_row(first_row, 0);
  const int64_t bottom = stored_row(first_row + rows - 1, axis.filter_size - 1);
  const auto advance = [&](Matrix& matrix, int64_t row) {
    if (matrix.present()) matrix.data = matrix.address({first_image, row}, 0, 0);
  };
  advance(windows.x, top);
  for (Matrix* matrix : {&problem.out, &problem.epilogue.residual, &problem.epilogue.bias})
    advance(*matrix, first_row);
  windows.images = images;
  axis.padding += top * windows.upsample - first_row * axis.stride;
  axis.input = std::min(axis.input, (bottom - top + 1) * windows.upsample);
  axis.output = rows;
  return problem;
}

void run(Recorder& recorder, const ConvProblem& given) {
  const Route route = route_of(recorder, given);
  const ConvProblem problem = route == Route::kWinograd ? with_transformed_filters(recorder, given) : given;
  const auto& [images, groups, channels, upsample, along_h, along_w, x, along_t] = problem.windows;

  // How many rows of results, in one image or over several, keep every array within a binding.
  const int64_t x_row_bytes = along_w.input / upsample * groups * channels * size_of(x.dtype);
  const int64_t halo = (along_h.filter_size - 1) * along_h.dilation + 1;
  const int64_t rows_of_x =
      (recorder.most_bytes() / std::max<int64_t>(x_row_bytes, 1) * upsample - halo - 2 * upsample) /
      along_h.stride;
  int64_t rows = std::min(rows_of_x, recorder.most_bytes() / (along_w.output * groups * problem.filters * 4));
  if (route == Route::kWinograd) rows = std::min(rows, winograd_rows_at_once(recorder, problem));
  const int64_t band_rows = std::max<int64_t>(rows / 2 * 2, route == Route::kWinograd ? 2 : 1);
  const int64_t band_images = std::max<int64_t>(rows / round_up(along_h.output, 2), 1);

  for (int64_t image = 0; image < images; image += band_images) {
    for (int64_t row = 0; row < along_h.output; row += band_rows) {
      const ConvProblem band = band_of(problem, image, std::min(band_images, images - image), row,
                                       std::min(band_rows, along_h.output - row));
      if (route == Route::kWinograd) {
        launch_winograd(recorder, band);
        continue;
      }
      for_each_part(recorder, views_of(band), [&](const Part& part) {
        route == Route::kDirect ? launch_direct(recorder, band, part.views)
                                : launch_gemm(recorder, implicit_gemm_of(recorder, band, part.views));
      });
    }
  }
}

std::vector<KernelEstimate> kernels(Recorder& recorder, const ConvProblem& problem) {
  const Route route = route_of(recorder, problem);
  std::vector<KernelEstimate> found =
      gemm_kernels(recorder, implicit_gemm_of(recorder, problem, views_of(problem)));
  found.insert(route == Route::kDirect ? found.begin() : found.end(), {"direct"});
  if (suits_winograd(problem) && problem.algorithm != ConvAlgorithm::kDirect)
    found.insert(route == Route::kWinograd ? found.begin() : found.end(), {"winograd"});
  return found;
}

bool supports(const ConvProblem& problem) { return !problem.windows.span_frames(); }

const Registration<ConvProblem> kConv({.run = run, .kernels = kernels, .supports = supports});

}  // namespace
}  // namespace ridgeline::webgpu
