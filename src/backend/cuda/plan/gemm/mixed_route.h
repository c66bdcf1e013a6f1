// Which GEMMs a mixed tile can run, and the copy of B's scales that it may need first.
#pragma once

#include <optional>

#include "backend/cuda/plan/gemm/shape.h"
#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {

struct MixedRoute {
  WeightForm form;
  Arithmetic arithmetic;
};

// Empty unless B's values can be read in place.
std::optional<MixedRoute> mixed_route(const GemmProblem& problem);

// Sets the shape's fields that describe B's scales. Returns whether the tile can read those in place: they
// are contiguous along N (or along K, for MXFP4), in blocks whose length is a power of two, and have a type
// that it takes.
bool describe_weight_scales(const GemmProblem& problem, GemmShape& shape);

// A copy of B's scales and zero points in the workspace, with one for each row. A gate's halves follow one
// another. The matrices have no address yet.
struct StagedScales {
  Matrix scales;
  Matrix zeros;
  int64_t block_columns;
  int64_t groups;
  int64_t half_rows;
  BatchIndex batch_sizes;
  size_t scale_bytes;
  size_t zero_bytes;
};

StagedScales staged_scales(const GemmProblem& problem, const GemmShape& shape);

GemmProblem with_staged_scales(GemmProblem problem, const StagedScales& staged, std::byte* workspace);

}  // namespace ridgeline
