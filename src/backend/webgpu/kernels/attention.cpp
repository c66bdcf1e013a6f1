// Fused attention: the choice between its two kernels, and their launches.
#include <algorithm>
#include <optional>

#include "backend/webgpu/kernels/gemm_plan.h"
#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/self_check.h"
#include "backend/webgpu/launch/dispatch.h"
#include "backend/webgpu/launch/parts.h"
#include "core/error.h"
#include "problem/attention/problem.h"

namespace ridgeline::webgpu {
namespace {

enum Axis : uint8_t { kSequence, kQuery };
enum Array : uint8_t { kQ, kK, kV, kOut, kLogSumExp, kMask, kSinks };

constexpr int kPlainThreads = 128;
constexpr int kPlainQueryBytes = 13056;  // What the plain kernel's other arrays leave of 32 KB.
constexpr int kMostPlainVectors = 4;
constexpr int kSplitGranule = 64;
constexpr int64_t kMostSplits = 32;
constexpr int64_t kLeastSplitKeys = 256;  // With fewer, the merge costs more than the split gains.
constexpr int kSubgroups = 4;
constexpr int kWorkgroupChunks = 2048 - 8;  // 32 KB, less the kernel's few other variables.
// The queries' fragments and the accumulators stay in registers.
constexpr int kMostHeldFragments = 24;
constexpr int kMostHeldInSoftware = 10;  // With more, lavapipe compiles for over ten seconds.

// The sizes are those of attention_plain.wgsl.
struct PlainConfig {
  int lanes;
  int vectors;
  bool holds_queries;

  int rows() const { return 4 * kPlainThreads / lanes; }
  int keys() const { return 8 * lanes; }
};

// With fewer lanes a tile has more rows, so each key is loaded fewer times.
PlainConfig plain_config(const AttentionProblem& problem) {
  const int row_bytes = (ceil_div(problem.head_dim, 4) | 1) * 4 * size_of(problem.q.dtype);
  for (int lanes = 4;; lanes *= 2) {
    const int vectors = ceil_div(problem.head_dim_v, 4 * lanes);
    PlainConfig config{lanes, std::clamp(vectors, 1, kMostPlainVectors), false};
    config.holds_queries = row_bytes <= kPlainQueryBytes / config.rows();
    if (lanes == 16 || (config.holds_queries && vectors <= kMostPlainVectors)) return config;
  }
}

struct MatrixConfig {
  int keys;
  int dim_fragments;
  int value_fragments;

  std::string name() const { return "matrix " + std::to_string(keys) + " keys"; }
};

// Those that fit, with the most keys first. The sizes are those of attention_matrix.wgsl.
std::vector<MatrixConfig> matrix_configs(const AttentionProblem& problem, const Capabilities& device) {
  if (!can_use_matrices(device, problem.q.dtype == Dtype::kFloat16) || problem.head_dim_v == 0) return {};
  const MatrixShape shape = device.matrix.value_or(MatrixShape{});
  const int dims = ceil_div(std::max(problem.head_dim, 1), shape.k);
  const int values = ceil_div(problem.head_dim_v, shape.n);
  const int rows = kSubgroups * shape.m;
  const int most_held = device.is_software ? kMostHeldInSoftware : kMostHeldFragments;
  std::vector<MatrixConfig> configs;
  for (const int lane_keys : {16, 8}) {
    const int keys = lane_keys * shape.subgroup_size / shape.m;
    const int k_pitch = dims * shape.k / shape.chunk() + 1;
    const int chunks = std::max(keys * k_pitch, rows * (shape.n / 4 + 1)) +
                       keys * (values * shape.n / shape.chunk() + 1) + rows * (keys / 4 + 1);
    if (dims + values <= most_held && lane_keys >= shape.k && keys <= 4 * shape.k &&
        std::max(chunks, rows * k_pitch) <= kWorkgroupChunks)
      configs.push_back({keys, dims, values});
  }
  // A software adapter compiles the smallest fastest.
  if (device.is_software) std::ranges::reverse(configs);
  return configs;
}

// The views of `heads` heads from `first_head`, which are all of them or only one.
Views views_of(const AttentionProblem& problem, int first_head, int heads) {
  const int group_size = problem.heads / problem.kv_heads;
  const int by_sequence = problem.packed() ? -1 : kSequence;
  const int by_query = problem.packed() ? -1 : kQuery;
  const auto for_queries = [&](const char* name, const Matrix& matrix, int columns) {
    return View::of(name, matrix, {problem.batches(), problem.heads, problem.queries, columns})
        .sliced(1, first_head, heads)
        .split({by_sequence, -1, by_query, -1})
        .along(3);
  };
  const Paging& paging = problem.paging;
  const auto for_keys = [&](const char* name, const Matrix& matrix, int columns) {
    const Extents sizes = paging.present()
                              ? Extents{paging.page_count, problem.kv_heads, 1 << paging.page_shift, columns}
                              : Extents{problem.batches(), problem.kv_heads, problem.keys, columns};
    return View::of(name, matrix, sizes)
        .sliced(1, first_head / group_size, ceil_div(heads, group_size))
        .split({paging.present() ? -1 : by_sequence, -1, -1, -1})
        .along(3);
  };
  const int table_rows = problem.packed() ? problem.sequences - 2 : problem.sequences;
  return {for_queries("q", problem.q, problem.head_dim),
          for_keys("k", problem.k, problem.head_dim),
          for_keys("v", problem.v, problem.head_dim_v),
          for_queries("out", problem.out, problem.head_dim_v).writing(),
          for_queries("lse", problem.log_sum_exp, 1).along(-1).writing(),
          for_queries("mask", problem.mask, problem.keys),
          View::of("sinks", problem.sinks, {1, problem.heads, 1, 1}).sliced(1, first_head, heads),
          View::of("query_starts", problem.query_starts, 1, problem.sequences + 1),
          View::of("key_starts", problem.key_starts, 1, problem.sequences + 1),
          View::of("table", paging.table, table_rows, problem.keys >> paging.page_shift)
              .split({-1, -1, by_sequence, -1}),
          View::of("lengths", paging.lengths, 1, table_rows).split({-1, -1, -1, by_sequence})};
}

bool hides_keys(const AttentionProblem& problem) {
  return problem.mask.present() || problem.left < kLongestAttentionAxis ||
         problem.right < kLongestAttentionAxis;
}

int64_t tiles_of(const AttentionProblem& problem, int64_t queries, int rows) {
  return problem.packed() ? queries / rows + problem.sequences : ceil_div(queries, rows);
}

void run_tiles(Dispatch& dispatch, const AttentionProblem& problem, const Part& part, int rows, int keys,
               int width) {
  const auto [batches, heads, queries, head_dim] = part.views[kQ].sizes;
  const int64_t tiles = tiles_of(problem, queries, rows);
  const int64_t splits = part.views[kOut].sizes[0] / batches;
  for (int i = 0; i < part.views.size(); ++i)
    dispatch.array(i <= kV ? part.views[i].along(3, width) : part.views[i]);
  dispatch.constant("ROWS", rows)
      .constant("KEYS", keys)
      .constant("PAGED", problem.paging.present() ? 1 : 0)
      .constant("SOFTCAP", problem.softcap > 0 ? 1 : 0)
      .constant("MASKED", part.views[kMask].present() ? 1 : 0)
      .constant("SPLIT", splits > 1 ? 1 : 0)
      .constant("SPLIT_GRANULE", kSplitGranule)
      .integer("splits", splits)
      .integer("tiles", tiles)
      .integer("sequences", problem.sequences)
      .integer("heads", heads)
      .integer("group_size", heads / part.views[kK].sizes[1])
      .integer("queries", queries)
      .integer("first_query", part.first[kQuery])
      .integer("all_queries", problem.queries)
      .integer("keys", problem.keys)
      .integer("head_dim", problem.head_dim)
      .integer("head_dim_v", problem.head_dim_v)
      .integer("left", problem.left)
      .integer("right", problem.right)
      .integer("aligns_ends", problem.aligns_ends ? 1 : 0)
      .integer("pages", problem.paging.page_count)
      .integer("page_shift", problem.paging.page_shift)
      .real("scale", problem.scale)
      .real("softcap", problem.softcap)
      .run(batches * splits * heads * tiles);
}

void launch_plain(Recorder& recorder, const AttentionProblem& problem, const Part& part, bool repairs) {
  const PlainConfig config = plain_config(problem);
  Dispatch dispatch(recorder, {"attention_plain", "attention_rules", "attention_results"});
  dispatch.constant("LANES", config.lanes)
      .constant("VECTORS", config.vectors)
      .constant("QUERY_BYTES", kPlainQueryBytes)
      .constant("NARROW_QUERIES", size_of(problem.q.dtype) == 2 ? 1 : 0)
      .constant("HIDES_KEYS", hides_keys(problem) ? 1 : 0)
      .integer("holds_queries", config.holds_queries ? 1 : 0)
      .integer("repairs", repairs ? 1 : 0);
  run_tiles(dispatch, problem, part, config.rows(), config.keys(), 4);
}

void launch_matrix(Recorder& recorder, const AttentionProblem& problem, const Part& part,
                   const MatrixConfig& config) {
  const MatrixShape shape = recorder.capabilities().matrix.value_or(MatrixShape{});
  const int lane_keys = config.keys * shape.m / shape.subgroup_size;
  const int values_per_load = kSubgroups * shape.subgroup_size * shape.chunk();
  Dispatch dispatch(recorder, {"attention_matrix", "attention_rules", "attention_results"});
  dispatch.use_matrices()
      .constant("DIM_FRAGMENTS", config.dim_fragments)
      .constant("VALUE_FRAGMENTS", config.value_fragments)
      .constant("KEY_FRAGMENTS", config.keys / shape.n)
      .constant("LANE_VECTORS", lane_keys / 4)
      .constant("LANE_CHUNKS", lane_keys / shape.chunk())
      .constant("K_LOADS", ceil_div(config.keys * config.dim_fragments * shape.k, values_per_load))
      .constant("V_LOADS", ceil_div(config.keys * config.value_fragments * shape.n, values_per_load));
  run_tiles(dispatch, problem, part, kSubgroups * shape.m, config.keys, shape.chunk());
}

// The check's scores spread widely enough that rows are rescaled.
bool is_trusted(Gpu& gpu, const MatrixConfig& config) {
  const int fragment = gpu.capabilities().matrix.value_or(MatrixShape{}).m;
  const int dims = config.dim_fragments * fragment;
  const int values = config.value_fragments * fragment;
  const int queries = kSubgroups * fragment + 3;
  const auto check = [&](Recorder& recorder, std::byte* data, const View& out, bool use_matrices) {
    const AttentionProblem problem{.sequences = 1,
                                   .heads = 1,
                                   .kv_heads = 1,
                                   .queries = queries,
                                   .keys = 150,
                                   .head_dim = dims,
                                   .head_dim_v = values,
                                   .scale = 1,
                                   .q = {data, Dtype::kFloat16, dims, 1},
                                   .k = {data + kCheckValues / 2, Dtype::kFloat16, dims, 1},
                                   .v = {data + kCheckValues / 4, Dtype::kFloat16, values, 1},
                                   .out = out.matrix()};
    const Part part{views_of(problem, 0, 1)};
    use_matrices ? launch_matrix(recorder, problem, part, config)
                 : launch_plain(recorder, problem, part, false);
  };
  const std::string key =
      "attention " + std::to_string(dims) + '/' + std::to_string(values) + ", " + config.name();
  return passes_check(gpu, key, queries, values, 0.01F, check);
}

// Empty for the plain kernel.
std::optional<MatrixConfig> chosen_config(Recorder& recorder, const AttentionProblem& problem) {
  const std::string_view forced = recorder.options().kernel;
  for (const MatrixConfig& config : matrix_configs(problem, recorder.capabilities())) {
    if ((forced.empty() || forced == config.name()) && is_trusted(recorder.gpu(), config)) return config;
  }
  if (!forced.empty() && forced != "plain")
    fail(Failure::kInvalidValue, "kernel '", forced, "' cannot run this attention");
  return std::nullopt;
}

// The keys are split among workgroups where the queries alone would leave cores idle.
int64_t splits_of(const Recorder& recorder, const AttentionProblem& problem, const Part& part, int rows) {
  const View& out = part.views[kOut];
  if (recorder.options().batch_invariant || !out.present()) return 1;
  const int64_t workgroups = out.sizes[0] * out.sizes[1] * tiles_of(problem, out.sizes[2], rows);
  const int64_t splits =
      std::min({recorder.capabilities().cores / workgroups, kMostSplits, problem.keys / kLeastSplitKeys,
                recorder.most_bytes() / (8 * out.count())});
  return std::max<int64_t>(splits, 1);
}

// The same part, with temporary arrays for each split's accumulators and for its rows' maxima and sums.
Part with_partial_results(Recorder& recorder, Part part, int64_t splits) {
  const auto [batches, heads, queries, columns] = part.views[kOut].sizes;
  part.views[kOut] = recorder.temporary("out", Dtype::kFloat32, {batches * splits, heads, queries, columns})
                         .along(3)
                         .writing();
  part.views[kLogSumExp] =
      recorder.temporary("lse", Dtype::kFloat32, {batches * splits, heads, queries, 2}).writing();
  return part;
}

void launch_merge(Recorder& recorder, const Part& part, const Part& partial) {
  const auto [batches, heads, queries, columns] = part.views[kOut].sizes;
  Dispatch(recorder, {"attention_merge", "attention_results"})
      .array(partial.views[kOut].named("partials").writing(false))
      .array(partial.views[kLogSumExp].named("states").writing(false))
      .array(part.views[kOut])
      .array(part.views[kLogSumExp])
      .array(part.views[kSinks])
      .constant("MASKED", part.views[kMask].present() ? 1 : 0)
      .constant("SPLIT", 0)
      .integer("splits", partial.views[kOut].sizes[0] / batches)
      .integer("heads", heads)
      .integer("queries", queries)
      .integer("head_dim_v", columns)
      .run_items(batches * heads * queries * ceil_div(columns, 4));
}

void run_part(Recorder& recorder, const AttentionProblem& problem, const Part& part,
              const std::optional<MatrixConfig>& config) {
  const Recorder::Scope scope(recorder);
  const int rows = config ? kSubgroups * recorder.capabilities().matrix.value_or(MatrixShape{}).m
                          : plain_config(problem).rows();
  const int64_t splits = splits_of(recorder, problem, part, rows);
  const Part written = splits > 1 ? with_partial_results(recorder, part, splits) : part;
  if (config) launch_matrix(recorder, problem, written, *config);
  if (!config || hides_keys(problem)) launch_plain(recorder, problem, written, config.has_value());
  if (splits > 1) launch_merge(recorder, part, written);
}

void run(Recorder& recorder, const AttentionProblem& problem) {
  const std::optional<MatrixConfig> config = chosen_config(recorder, problem);
  const bool fits = std::ranges::all_of(views_of(problem, 0, problem.heads), [&](const View& view) {
    return view.span_bytes() <= recorder.most_bytes();
  });
  const int heads_at_once = fits ? problem.heads : 1;
  for (int head = 0; head < problem.heads; head += heads_at_once) {
    for_each_part(recorder, views_of(problem, head, heads_at_once),
                  [&](const Part& part) { run_part(recorder, problem, part, config); });
  }
}

std::vector<KernelEstimate> kernels(Recorder& recorder, const AttentionProblem& problem) {
  const std::optional<MatrixConfig> planned = chosen_config(recorder, problem);
  std::vector<KernelEstimate> found{{"plain"}};
  for (const MatrixConfig& config : matrix_configs(problem, recorder.capabilities()))
    found.insert(planned && planned->keys == config.keys ? found.begin() : found.end(), {config.name()});
  return found;
}

void run_bounds(Recorder& recorder, const BoundsProblem& problem) {
  for (const BoundsProblem::Side& side : {problem.queries, problem.keys}) {
    if (!side.starts.present()) continue;
    Dispatch(recorder, {"attention_bounds"})
        .array(View::of("given", side.given, 1, problem.count))
        .array(View::of("starts", side.starts, 1, problem.count + 2).writing())
        .integer("count", problem.count)
        .integer("rows", side.rows)
        .run(1);
  }
}

const Registration<AttentionProblem> kAttention({run, kernels});
const Registration<BoundsProblem> kBounds({run_bounds});

}  // namespace
}  // namespace ridgeline::webgpu
