// Chooses the type in which the tensor cores multiply two operands, and how each is first staged (repacked,
// upcast or dequantised). Unless the caller allows TF32, no step rounds a value.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/tma_layout.h"
#include "backend/options.h"
#include "problem/gemm/problem.h"

namespace ridgeline {

// All but the first make a copy in the workspace.
enum class Staging : uint8_t {
  kInPlace,
  kRepack,       // The copy has a layout that TMA can address.
  kUpcast,       // The copy has a wider type, and any zero points are subtracted.
  kApplyScales,  // The copy is upcast and multiplied by the block scales.
  kDequantize,   // The copy is upcast and multiplied by the block scales and the global scale.
};

struct Arithmetic {
  Dtype dtype;  // kFloat32 multiplies as TF32.
  Staging a = Staging::kInPlace;
  Staging b = Staging::kInPlace;
};

// Looks at types and blocks only, so it never asks for repacking. Empty if the tensor cores are of no use.
std::optional<Arithmetic> choose_arithmetic(const GemmProblem& problem, const Options& options,
                                            bool multiplies_fp8);

// The first returns the operand without the scales that its staging applies, and the second with only those.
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
