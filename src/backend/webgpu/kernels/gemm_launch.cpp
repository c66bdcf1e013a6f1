#include "backend/webgpu/kernels/gemm_launch.h"

#include <cstdlib>

#include "backend/webgpu/kernels/epilogue.h"
#include "backend/webgpu/kernels/self_check.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

bool is_k_major(const View& operand) {
  if (operand.sizes[2] == 1 || operand.sizes[3] == 1) return operand.sizes[2] == 1;
  return operand.strides[2] == 0 || std::abs(operand.strides[3]) <= std::abs(operand.strides[2]);
}

void add_matrix_constants(Dispatch& dispatch, const GemmConfig& config, const MatrixShape& shape) {
  const auto [subgroups_m, subgroups_n, fragments_m, fragments_n] = config.matrix;
  const int values_per_load = subgroups_m * subgroups_n * shape.subgroup_size * shape.chunk();
  dispatch.use_matrices()
      .constant("SUBGROUPS_M", subgroups_m)
      .constant("SUBGROUPS_N", subgroups_n)
      .constant("FRAGMENTS_M", fragments_m)
      .constant("FRAGMENTS_N", fragments_n)
      .constant("K_STEPS", config.tile_k / shape.k)
      .constant("A_LOADS", config.tile_m * config.tile_k / values_per_load)
      .constant("B_LOADS", config.tile_n * config.tile_k / values_per_load)
      .constant("GATE_RUN", fragments_n * shape.n / 2);
}

void launch(Recorder& recorder, const Gemm& gemm, const GemmConfig& config) {
  const Recorder::Scope scope(recorder);
  const auto [batch, m, n, k, gated, half_operands] = gemm.sizes;
  const bool splits = config.splits > 1;
  const View partial =
      splits ? recorder.temporary("partial", Dtype::kFloat32, {config.splits, batch, m, round_up(n, 4)})
             : View{"partial"};
  Gemm multiplying = gemm;
  if (splits) {
    for (View* view : {&multiplying.bias, &multiplying.residual, &multiplying.out}) *view = view->absent();
  }
  Dispatch dispatch(recorder, {config.uses_matrices() ? "gemm_matrix" : "gemm_plain", "gemm_tile",
                               gemm.operands, "epilogue", "activation"});
  const MatrixShape shape = recorder.capabilities().matrix.value_or(MatrixShape{});
  if (config.uses_matrices()) {
    add_matrix_constants(dispatch, config, shape);
  } else {
    dispatch.constant("BLOCKS_M", config.tile_m / 64)
        .constant("BLOCKS_N", config.tile_n / 64)
        .constant("UNROLL", recorder.capabilities().is_software ? 1 : 16)
        .constant("GATE_RUN", 64);
  }
  add_operands(dispatch, multiplying, config.uses_matrices() ? shape.chunk() : 4);
  dispatch.constant("TILE_M", config.tile_m)
      .constant("TILE_N", config.tile_n)
      .constant("TILE_K", config.tile_k)
      .integer("splits", config.splits)
      .integer("split_k", round_up(ceil_div(k, config.splits), config.tile_k))
      .array(partial.writing().along(3))
      .run(config.tiles(gemm.sizes) * config.splits);
  if (!splits) return;

  Gemm reducing = gemm;
  reducing.a = gemm.a.absent();
  reducing.b = gemm.b.absent();
  Dispatch reduction(recorder, {"gemm_reduce", gemm.operands, "epilogue", "activation"});
  add_operands(reduction, reducing, 4);
  reduction.integer("splits", config.splits).array(partial.along(3)).run_items(batch * m * ceil_div(n, 4));
}

// The check has the operands' layouts, and covers more than one tile and more than two stages.
bool is_trusted(Gpu& gpu, const Gemm& gemm, const GemmConfig& config) {
  if (!config.uses_matrices()) return true;
  const int64_t m = config.tile_m + 8;
  const int64_t n = config.tile_n + 8;
  const int64_t k = 2 * config.tile_k + 8;
  const auto check = [&](Recorder& recorder, std::byte* data, const View& out, bool use_matrices) {
    const auto operand = [&](std::byte* start, int64_t rows, bool k_major) {
      return View{"", start, Dtype::kFloat16, {1, 1, rows, k}, {0, 0, k_major ? k : 1, k_major ? 1 : rows}};
    };
    GemmConfig checked = use_matrices ? config : kSmallestPlainConfig;
    checked.splits = 1;
    launch(recorder,
           matmul_of(operand(data, m, gemm.a_k_major), operand(data + kCheckValues, n, gemm.b_k_major), {},
                     {}, out, {}),
           checked);
  };
  std::string key = config.tile_name();
  key += {' ', gemm.a_k_major ? 'n' : 't', gemm.b_k_major ? 't' : 'n'};
  return passes_check(gpu, key, m, n, 0, check);
}

GemmConfig chosen_config(Recorder& recorder, const Gemm& gemm) {
  const std::string_view forced = recorder.options().kernel;
  for (const GemmConfig& config : gemm_configs(gemm.sizes, recorder.capabilities(), recorder.options())) {
    if ((forced.empty() || config.name() == forced) && is_trusted(recorder.gpu(), gemm, config))
      return config;
  }
  fail(Failure::kInvalidValue, "kernel '", forced, "' cannot run this GEMM");
}

}  // namespace

Gemm matmul_of(const View& a, const View& b, const View& bias, const View& residual, const View& out,
               const Epilogue& epilogue) {
  const bool half_operands = a.dtype == Dtype::kFloat16 && b.dtype == Dtype::kFloat16;
  return {.sizes = {out.sizes[0] * out.sizes[1], out.sizes[2], out.sizes[3], a.sizes[3],
                    epilogue.activation.gated(), half_operands},
          .a = a,
          .b = b,
          .bias = bias.along(3),
          .residual = residual.along(3),
          .out = out.along(3),
          .epilogue = epilogue,
          .a_k_major = is_k_major(a),
          .b_k_major = is_k_major(b),
          .operands = "gemm_operands",
          .describe = [inner = out.sizes[1]](Dispatch& dispatch) { dispatch.integer("inner", inner); }};
}

void add_operands(Dispatch& dispatch, const Gemm& gemm, int vector_width) {
  const auto vector_axis = [&](bool k_major) {
    return gemm.k_period % vector_width != 0 ? -1 : (k_major ? 3 : 2);
  };
  add_epilogue(dispatch, gemm.epilogue)
      .constant("A_K_MAJOR", gemm.a_k_major ? 1 : 0)
      .constant("B_K_MAJOR", gemm.b_k_major ? 1 : 0)
      .integer("m", gemm.sizes.m)
      .integer("n", gemm.sizes.n)
      .integer("k", gemm.sizes.k)
      .array(gemm.a.named("a").along(vector_axis(gemm.a_k_major), vector_width))
      .array(gemm.b.named("b").along(vector_axis(gemm.b_k_major), vector_width))
      .array(gemm.bias.named("bias"))
      .array(gemm.residual.named("residual"))
      .array(gemm.out.named("out").writing());
  gemm.describe(dispatch);
}

void launch_gemm(Recorder& recorder, const Gemm& gemm) {
  launch(recorder, gemm, chosen_config(recorder, gemm));
}

std::vector<KernelEstimate> gemm_kernels(Recorder& recorder, const Gemm& gemm) {
  const std::string planned = chosen_config(recorder, gemm).name();
  std::vector<KernelEstimate> kernels{{planned}};
  for (const GemmConfig& config : gemm_configs(gemm.sizes, recorder.capabilities(), recorder.options())) {
    if (config.name() != planned) kernels.push_back({config.name()});
  }
  return kernels;
}

}  // namespace ridgeline::webgpu
