// In which type the tensor cores multiply two operands, and what must first be done to each. Unless the
// caller allows TF32, no step rounds a value.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/options.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// All but the first make a copy in the workspace.
enum class Staging : uint8_t {
  kInPlace,
  kRepack,       // In a layout that TMA can address.
  kUpcast,       // In a wider type.
  kApplyScales,  // Also multiplied by the blocks' scales.
  kDequantize,   // And by the global one.
};

struct Arithmetic {
  Dtype dtype;  // kFloat32 multiplies as TF32.
  Staging a = Staging::kInPlace;
  Staging b = Staging::kInPlace;
};

// Looks at types and blocks only, so it never asks for repacking. Empty if the tensor cores are of no use.
std::optional<Arithmetic> choose_arithmetic(const GemmProblem& problem, const Options& options,
                                            bool multiplies_fp8);

// The operand without the scales that its staging applies, and with only those.
Operand left_to_the_kernel(Operand operand, Staging staging);
Operand applied_in_staging(Operand operand, Staging staging);

struct StagedShape {
  int64_t rows;
  int64_t k;
  BatchIndex batch_sizes;
  Dtype dtype;
  bool allows_mn_major;
};

Repacked staged_layout(const Operand& operand, Staging staging, const StagedShape& shape);

}  // namespace ridgeline
