// A GEMM of a few rows and a constant weight. An RMS norm's weight is applied to x as it is loaded, and its
// factor to the sums.
#include "backend/cuda/common/ptx/global_memory.cuh"
#include "backend/cuda/common/ptx/math.cuh"
#include "backend/cuda/common/runtime/registry.h"
#include "backend/cuda/sm90/strips/block.cuh"
#include "backend/cuda/sm90/strips/launch.h"

namespace ridgeline::gpu {
namespace {

struct FewRowsParams {
  CUtensorMap maps[2];  // Of the weight, or of the gate and the up projection.
  StripPlan plan;
  int n;
  int gate_shift;  // 1 with a gate, and otherwise 0.
  float epsilon;
  float weight_offset;
  Matrix x;
  Matrix norm;
  Matrix out;
  Epilogue epilogue;
};

// What the epilogue adds to one result. It is loaded long before it is upcast.
class Terms {
 public:
  RL_DEVICE Terms(const Epilogue& epilogue, int row, int column, bool inside) {
    const Matrix* matrices[] = {&epilogue.bias, &epilogue.bias_up, &epilogue.residual};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (inside && matrices[i]->present())
        bits_[i] = load_bits(matrices[i]->address({}, row, column), matrices[i]->dtype);
    }
  }

  RL_DEVICE float apply(const Epilogue& epilogue, float sum, float up_sum) const {
    const auto biased = [&](float value, int i) {
      return epilogue.alpha * value + epilogue.bias_scale * upcast(bits_[i], epilogue.bias.dtype);
    };
    float value = biased(sum, 0);
    visit_activation<ptx::FastMath>(epilogue.activation, [&](auto function) { value = function(value); });
    if (epilogue.activation.gated())
      value *= gate_factor<ptx::FastMath>(biased(up_sum, 1), epilogue.activation);
    return value + epilogue.residual_scale * upcast(bits_[2], epilogue.residual.dtype);
  }

 private:
  uint32_t bits_[3] = {};
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kStripThreads, 2) few_rows(const __grid_constant__ FewRowsParams params) {
  if (threadIdx.x == 0) ptx::prefetch_tensor_map(params.maps[0]);
  if (!touch_parameters<sizeof(params.maps)>(params)) return;
  const StripPlan& plan = params.plan;
  const BlockUnits units(plan);
  const int shift = params.gate_shift;
  const auto strip_at = [&](int strip) {
    return Strip{&params.maps[strip & shift], 0, (units.first + (strip >> shift)) * kRowsInStrip, 0};
  };
  StripBlock<kDtype, decltype(strip_at)> block(plan, units.count << shift, strip_at);
  block.start_loads();
  if (const auto k = static_cast<int>(threadIdx.x) * kStageKBytes / 2;
      params.norm.present() && k < plan.k && blockIdx.x == 0)
    ptx::prefetch(params.norm.data + 2 * k);

  // A warp finishes results of one row.
  const int row_warps = kStripWarps / plan.inputs;
  const int row = ptx::warp_index() / row_warps;
  const int first = ptx::warp_index() % row_warps * kWarpSize + ptx::lane_index();
  const int first_column = units.first * kRowsInStrip;
  const int columns = row < plan.inputs ? min(units.count * kRowsInStrip, params.n - first_column) : 0;
  const auto terms_of = [&](int own) {
    return Terms(params.epilogue, row, first_column + own, own < columns);
  };
  const Matrix& out = params.out;
  auto* address = const_cast<std::byte*>(ptx::opaque_copy(out.address({}, row, first_column + first)));
  ptx::wait_for_previous_kernel();
  Terms terms = terms_of(first);
  block.hold_inputs(params.x, params.norm, params.weight_offset);
  const float factor = params.norm.present()
                           ? rsqrtf(block.sum_of_squares(row) / static_cast<float>(plan.k) + params.epsilon)
                           : 1;
  block.multiply();
#pragma unroll 1
  for (int own = first; own < columns;) {
    const auto sum = [&](int half) {
      return factor * block.sum((own / kRowsInStrip << shift) + half, row, own % kRowsInStrip);
    };
    store_bits(address, out.dtype, round_to(terms.apply(params.epilogue, sum(0), sum(shift)), out.dtype));
    own += row_warps * kWarpSize;
    if (own >= columns) return;
    terms = terms_of(own);
    address = out.address({}, row, first_column + own);
  }
}

StripPlan plan_normalized(const NormalizedGemmProblem& problem, const Gpu& gpu, const Options& options) {
  return few_rows_plan(problem, gpu, options).value_or(StripPlan{});
}

const Registration kNormalizedKernel(
    planned_kernel<NormalizedGemmProblem, StripPlan, plan_normalized, launch_few_rows>(kFewRowsName));

}  // namespace

void launch_few_rows(const Queue& queue, const NormalizedGemmProblem& problem, const StripPlan& plan) {
  const GemmProblem& gemm = problem.gemm;
  FewRowsParams params{{},
                       plan,
                       static_cast<int>(gemm.n),
                       gemm.gated() ? 1 : 0,
                       problem.epsilon,
                       problem.weight_offset,
                       gemm.a.values,
                       problem.norm,
                       gemm.out,
                       gemm.epilogue};
  encode_strip_map(params.maps[0], gemm.b.values, {gemm.n, gemm.k});
  if (gemm.gated()) encode_strip_map(params.maps[1], gemm.b_up.values, {gemm.n, gemm.k});
  const auto kernel =
      gemm.a.values.dtype == Dtype::kFloat16 ? &few_rows<Dtype::kFloat16> : &few_rows<Dtype::kBfloat16>;
  launch(queue, reinterpret_cast<const void*>(kernel),
         {static_cast<unsigned>(plan.blocks()), kStripThreads, plan.shared_bytes}, &params);
}

}  // namespace ridgeline::gpu
