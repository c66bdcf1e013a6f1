// The kinds of GEMM that are timed and fitted.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "backend/cuda/plan/gemm/gpu_plan.h"
#include "core/error.h"

namespace ridgeline {

// FP8 has fp32 scales, 1x128 for the input and 128x128 for the weight. FP4 is MXFP4, and INT4 is prepared,
// with a bf16 scale for every 128 values.
struct GemmKind {
  std::string_view name;
  Dtype input;
  Dtype weight;
  bool transposed_weight = false;
};

inline constexpr std::array kGemmKinds = {GemmKind{"bf16", Dtype::kBfloat16, Dtype::kBfloat16},
                                          GemmKind{"fp8", Dtype::kFloat8E4m3, Dtype::kFloat8E4m3},
                                          GemmKind{"fp8-nn", Dtype::kFloat8E4m3, Dtype::kFloat8E4m3, true},
                                          GemmKind{"fp8-fp4", Dtype::kFloat8E4m3, Dtype::kFloat4Pair},
                                          GemmKind{"bf16-fp4", Dtype::kBfloat16, Dtype::kFloat4Pair},
                                          GemmKind{"bf16-int4", Dtype::kBfloat16, Dtype::kInt4Pair},
                                          GemmKind{"fp8-int4", Dtype::kFloat8E4m3, Dtype::kInt4Pair},
                                          GemmKind{"bf16-fp8", Dtype::kBfloat16, Dtype::kFloat8E4m3}};

inline const GemmKind& gemm_kind(std::string_view name) {
  for (const GemmKind& kind : kGemmKinds) {
    if (kind.name == name) return kind;
  }
  fail(Failure::kInvalidValue, "there is no kind of product '", name, "'");
}

// Memory that holds suitable numbers of each type. A GEMM uses the same range of each pool.
struct Pools {
  std::byte* bf16 = placeholder_address();
  std::byte* narrow = placeholder_address();
  std::byte* fp32_scales = placeholder_address();
  std::byte* ue8m0_scales = placeholder_address();
  std::byte* offsets = placeholder_address();  // The groups' offsets, as int32.
};

struct TunedGemm {
  GemmKind kind;
  int64_t groups;  // 0 for a GEMM without groups.
  int64_t m;       // The rows of each group.
  int64_t n;
  int64_t k;

  int64_t matrices() const { return std::max<int64_t>(groups, 1); }
  int64_t rows() const { return matrices() * m; }
  int64_t a_bytes() const { return round_up(rows() * k * size_of(kind.input), 1024); }
  int64_t b_bytes() const { return round_up(matrices() * n * k * bits_of(kind.weight) / 8, 1024); }
  int64_t input_bytes() const { return a_bytes() + b_bytes() + round_up(2 * n, 1024); }

  // The result is bf16, with a bias unless the GEMM has groups.
  GemmProblem problem(const Pools& pools = {}, int64_t offset = 0,
                      std::byte* out = placeholder_address()) const {
    const auto operand = [&](Dtype dtype, int64_t at, int64_t block_rows) -> Operand {
      if (dtype == Dtype::kBfloat16) return {{pools.bf16 + at, dtype, k, 1}};
      if (dtype == Dtype::kInt4Pair)
        return {{pools.narrow + at, dtype, k / 2, 1}, {pools.bf16 + at, Dtype::kBfloat16, 1, n}, {}, 1, 128};
      if (dtype == Dtype::kFloat4Pair)
        return {{pools.narrow + at, dtype, k / 2, 1},
                {pools.ue8m0_scales + at, Dtype::kFloat8E8m0, k / 32, 1},
                {},
                1,
                32};
      return {{pools.narrow + at, dtype, k, 1},
              {pools.fp32_scales + at, Dtype::kFloat32, ceil_div(k, 128), 1},
              {},
              block_rows,
              128};
    };
    GemmProblem gemm{.m = rows(),
                     .n = n,
                     .k = k,
                     .a = operand(kind.input, offset, 1),
                     .b = operand(kind.weight, offset + a_bytes(), 128),
                     .out = {out, Dtype::kBfloat16, n, 1}};
    if (kind.transposed_weight) gemm.b.values = {gemm.b.values.data, kind.weight, 1, n};
    if (groups > 0) {
      gemm.batch_sizes.inner = groups;
      gemm.b.values.batch_strides.inner = n * gemm.b.values.row_stride;
      gemm.b.scales.batch_strides.inner = ceil_div(n, gemm.b.block_rows) * gemm.b.scales.row_stride;
      gemm.groups = {
          .layout = GroupLayout::kOffsets, .count = groups, .indices = {pools.offsets, 0, sizeof(int32_t)}};
      return gemm;
    }
    gemm.epilogue.bias = {pools.bf16 + offset + a_bytes() + b_bytes(), Dtype::kBfloat16, 0, 1};
    return gemm;
  }

  // The plans of the planned family, the chosen one first. A tile of fitted height borrows its constants.
  std::vector<GpuGemmPlan> plans(const Gpu& gpu) const {
    std::vector<GpuGemmPlan> all = gpu_gemm_plans(problem(), gpu, {});
    std::erase_if(all, [](const GpuGemmPlan& plan) { return plan.shape.fitted(); });
    const Family family = all.at(0).shape.family;
    std::erase_if(all, [&](const GpuGemmPlan& plan) { return plan.shape.family != family; });
    return all;
  }
};

}  // namespace ridgeline
