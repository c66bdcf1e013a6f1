// The variant of all problems: everything that a back end can be asked to do.
#pragma once

#include <variant>

#include "problem/attention/decode_problem.h"
#include "problem/attention/merge_problem.h"
#include "problem/attention/problem.h"
#include "problem/conv/problem.h"
#include "problem/fill/problem.h"
#include "problem/gemm/normalized_problem.h"
#include "problem/gemm/problem.h"
#include "problem/indexer/problem.h"
#include "problem/mlp/problem.h"
#include "problem/moe/problem.h"
#include "problem/moe/route_problem.h"
#include "problem/norm/problem.h"
#include "problem/pointwise/problem.h"
#include "problem/quantize/problem.h"
#include "problem/random/problem.h"
#include "problem/rope/problem.h"
#include "problem/sample/problem.h"
#include "problem/sum/problem.h"

namespace ridgeline {

using Problem =
    std::variant<GemmProblem, FillProblem, QuantizeProblem, DequantizeProblem, SortSlotsProblem,
                 CombineProblem, NarrowProblem, FewSlotsProblem, AttentionProblem, BoundsProblem, ConvProblem,
                 TransformProblem, RowNormProblem, GroupNormProblem, MlpProblem, RandomProblem,
                 RandomSumProblem, SumProblem, PointwiseProblem, SoftmaxProblem, MergeProblem, IndexerProblem,
                 NormalizedGemmProblem, RopeProblem, RouteProblem, SampleProblem, DecodeProblem>;

// Calls visit(address) with a reference to every address that the problem holds, null ones included. Each
// kind of problem has an overload beside its struct. Those name every field in a structured binding, which
// stops compiling when a field is added, so that no address can be left out unnoticed.
template <class Visit>
void for_each_address(Problem& problem, Visit&& visit) {
  std::visit([&](auto& kind) { for_each_address(kind, visit); }, problem);
}

inline bool has_choice_of_kernels(const Problem& problem) {
  return std::holds_alternative<GemmProblem>(problem) || std::holds_alternative<AttentionProblem>(problem) ||
         std::holds_alternative<ConvProblem>(problem) || std::holds_alternative<MlpProblem>(problem) ||
         std::holds_alternative<RandomProblem>(problem) ||
         std::holds_alternative<RandomSumProblem>(problem) || std::holds_alternative<SumProblem>(problem) ||
         std::holds_alternative<IndexerProblem>(problem);
}

}  // namespace ridgeline
