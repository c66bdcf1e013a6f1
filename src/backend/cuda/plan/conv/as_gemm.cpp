// Lowers a convolution to a GEMM, and to the copies that its operands and its result need.
#include "backend/cuda/plan/conv/as_gemm.h"

#include <algorithm>
#include <optional>

#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/cuda/plan/vectors.h"

namespace ridgeline {
namespace {

// Returns the stride from one pixel to the next, if it stays the same past the end of an image row.
std::optional<int64_t> pixel_stride(const Matrix& images, int64_t height, int64_t width) {
  if (width == 1) return images.batch_strides.inner;
  if (height == 1 || images.batch_strides.inner == width * images.row_stride) return images.row_stride;
  return std::nullopt;
}

std::optional<int64_t> pixel_stride(const Matrix& results, const Windows& windows) {
  return pixel_stride(results, windows.along_h.output, windows.along_w.output);
}

bool images_make_one_matrix(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  const auto continues = [&](const Matrix& results) {
    return results.batch_strides.outer == windows.per_image() * pixel_stride(results, windows).value_or(0);
  };
  // TMA's windows run on into the very next image.
  return windows.images == 1 ||
         (windows.along_t.stride == 1 &&
          std::ranges::all_of(std::array{problem.out, problem.epilogue.bias, problem.epilogue.residual},
                              continues));
}

// Views the filters as images, each of which is covered by one window.
Windows filters_of(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  return {.images = windows.groups * problem.filters,
          .channels = windows.channels,
          .along_h = {.input = windows.filter_rows(), .filter_size = windows.filter_rows()},
          .along_w = {.input = windows.along_w.filter_size, .filter_size = windows.along_w.filter_size},
          .x = problem.weight};
}

// Returns the weight as a matrix with a row for each filter, or an absent matrix if TMA cannot read it so.
Matrix weight_in_place(const ConvProblem& problem, int64_t channel_pitch) {
  const Windows& windows = problem.windows;
  const Matrix& weight = problem.weight;
  const Matrix rows{weight.data, weight.dtype, weight.batch_strides.outer, 1};
  const bool dense =
      channel_pitch == windows.channels && (windows.channels == 1 || weight.column_stride == 1) &&
      (windows.filter_area() == 1 ||
       pixel_stride(weight, windows.filter_rows(), windows.along_w.filter_size) == channel_pitch);
  return dense && tma_addressable(rows, windows.groups * problem.filters, windows.gemm_k()) ? rows : Matrix{};
}

ConvAsGemm with_results_in_place(const ConvProblem& problem, bool implicit, std::byte* workspace) {
  const Windows& windows = problem.windows;
  const Dtype dtype = windows.x.dtype;
  const int64_t channel_pitch =
      implicit ? round_up(windows.channels, stage_channels(windows)) : windows.channels;
  const int64_t matrices = images_make_one_matrix(problem) ? 1 : windows.images;
  ConvAsGemm lowered{.windows = windows,
                     .gemm = {.m = windows.count() / matrices,
                              .n = problem.filters,
                              .k = windows.filter_area() * channel_pitch,
                              .batch_sizes = {windows.groups, matrices},
                              .out = problem.out,
                              .epilogue = problem.epilogue}};
  GemmProblem& gemm = lowered.gemm;
  const auto by_batch = [&](int64_t group_stride, int64_t image_stride) {
    return BatchIndex{windows.groups > 1 ? group_stride : 0, matrices > 1 ? image_stride : 0};
  };

  auto& [x_copy, weight_copy] = lowered.copies;
  if (implicit) {
    gemm.a.values = {placeholder_address(), dtype, gemm.k, 1};
    gemm.a_has_windows = true;
    gemm.a_repeats = static_cast<int>(ceil_div(
        windows.filter_area(), windows.along_t.stride * windows.along_h.stride * windows.along_w.stride));
    const ReadableImages readable = readable_images(windows, workspace);
    lowered.windows = readable.windows;
    x_copy = readable.copy;
  } else {
    x_copy = unfolding_of(windows, channel_pitch, workspace);
    const int64_t row = windows.groups * x_copy.pitch;
    gemm.a.values = {workspace, dtype, row, 1, by_batch(x_copy.pitch, gemm.m * row)};
  }

  Matrix& b = gemm.b.values = weight_in_place(problem, channel_pitch);
  gemm.b.pdl_safe = b.present() && (problem.weight_pdl_safe || x_copy.pitch > 0);
  if (!b.present()) {
    // Copying one filter position at a time lets neighbouring threads read neighbouring values of a weight
    // that is not channels-last.
    const Windows filters = implicit ? pixels_of(filters_of(problem)) : filters_of(problem);
    weight_copy = unfolding_of(filters, channel_pitch, workspace + x_copy.bytes());
    b = {weight_copy.destination, dtype, weight_copy.pitch * filters.per_image(), 1};
  }
  b.batch_strides = by_batch(problem.filters * b.row_stride, 0);

  for (Matrix* results : {&gemm.out, &gemm.epilogue.bias, &gemm.epilogue.residual, &gemm.epilogue.scale}) {
    results->row_stride = pixel_stride(*results, windows).value_or(0);
    results->batch_strides = by_batch(problem.filters * results->column_stride, results->batch_strides.outer);
  }
  lowered.workspace_bytes = x_copy.bytes() + weight_copy.bytes();
  return lowered;
}

// Whether the result is dense NCHW, with planes of whole vectors.
bool has_planar_result(const ConvProblem& problem) {
  const Windows& windows = problem.windows;
  const Matrix& out = problem.out;
  return pixel_stride(out, windows) == 1 && out.column_stride == windows.per_image() &&
         (windows.images == 1 ||
          out.batch_strides.outer == windows.groups * problem.filters * out.column_stride) &&
         out.column_stride % kVectorValues == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % kPlannedAlignment == 0;
}

// Describes a copy of `rows` pixels from each image into dense rows of `pitch` channels.
Unfolding dense_copy(const Matrix& source, int64_t images, int64_t rows, int64_t channels, int64_t pitch,
                     std::byte* destination) {
  return {{.images = images, .channels = channels, .along_w = {.input = rows, .output = rows}, .x = source},
          pitch,
          pitch,
          destination};
}

}  // namespace

bool has_even_results(const ConvProblem& problem) {
  return pixel_stride(problem.out, problem.windows) &&
         pixel_stride(problem.epilogue.residual, problem.windows);
}

ConvAsGemm as_gemm(const ConvProblem& problem, bool implicit, std::byte* workspace) {
  if (!has_planar_result(problem)) return with_results_in_place(problem, implicit, workspace);
  const Windows& windows = problem.windows;
  const int64_t pixels = windows.per_image();
  const int64_t filters = windows.groups * problem.filters;
  const int64_t pitch = round_up(filters, kVectorValues);
  ConvProblem channels_last = problem;
  channels_last.out = {
      workspace, problem.out.dtype, pitch, 1, {pixels * pitch, windows.along_w.output * pitch}};
  Matrix residual = problem.epilogue.residual;
  residual.row_stride = pixel_stride(residual, windows).value_or(0);
  const Unfolding residual_copy = dense_copy(residual, windows.images, pixels, filters, pitch, workspace);
  const bool copies_residual = residual.row_stride == 1 && residual.dtype == problem.out.dtype;
  if (copies_residual) channels_last.epilogue.residual = channels_last.out;

  const size_t bytes =
      dense_copy(channels_last.out, windows.images, pixels, filters, pitch, workspace).bytes();
  ConvAsGemm lowered = with_results_in_place(channels_last, implicit, workspace + bytes);
  if (copies_residual) lowered.residual_copy = residual_copy;
  lowered.result_copy =
      dense_copy(channels_last.out.transposed(), windows.images, filters, pixels, pixels, problem.out.data);
  lowered.workspace_bytes += bytes;
  return lowered;
}

}  // namespace ridgeline
