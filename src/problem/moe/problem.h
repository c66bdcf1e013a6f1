// The steps of a mixture-of-experts layer other than its two grouped GEMMs.
#pragma once

#include "core/epilogue.h"
#include "core/indices.h"
#include "core/operand.h"
#include "problem/moe/route_problem.h"

namespace ridgeline {

// A slot is one token's choice of one expert. They are numbered token by token.
struct Routing {
  static constexpr int64_t kElsewhere = -1;

  int64_t tokens = 0;
  int64_t top_k = 0;
  // This device has `experts` of the layer's `all_experts`, from `first_expert` on.
  int64_t experts = 0;
  int64_t first_expert = 0;
  int64_t all_experts = 0;
  Indices ids;
  // Each slot's row after sorting by expert, as dense int32. Absent if the slots are not sorted.
  Indices positions;

  RL_HOST_DEVICE int64_t slots() const { return tokens * top_k; }

  // The row, in the grouped GEMMs, of a slot whose expert is on this device.
  RL_HOST_DEVICE int row_of(int64_t token, int64_t choice) const {
    const int64_t slot = token * top_k + choice;
    return positions.present() ? read_at<int>(positions.data + slot * int64_t{sizeof(int)})
                               : static_cast<int>(slot);
  }

  // A slot's expert, counted from this device's first, or kElsewhere if this device does not have it.
  RL_HOST_DEVICE int64_t expert_of(int64_t token, int64_t choice) const {
    const int64_t id = ids.at(token, choice);
    return id >= first_expert && id < first_expert + experts ? id - first_expert : kElsewhere;
  }
};

template <class Visit>
void for_each_address(Routing& routing, Visit&& visit) {
  auto& [tokens, top_k, experts, first_expert, all_experts, ids, positions] = routing;
  for (Indices* array : {&ids, &positions}) visit(array->data);
}

// A stable sort of the slots by expert. It writes `routing.positions`, `offsets` and `sources`, all as dense
// int32.
struct SortSlotsProblem {
  Routing routing;
  Indices offsets;
  Indices sources;  // The token of each sorted row.
};

template <class Visit>
void for_each_address(SortSlotsProblem& problem, Visit&& visit) {
  auto& [routing, offsets, sources] = problem;
  for_each_address(routing, visit);
  for (Indices* array : {&offsets, &sources}) visit(array->data);
}

// out[token] = the sum, in order of choice, of weight x the slot's row, and then the residual.
struct CombineProblem {
  Routing routing;
  int64_t columns = 0;
  Matrix weights;
  Matrix rows;  // Dense, aligned, and of the result's type.
  Matrix residual;
  Matrix out;
};

template <class Visit>
void for_each_address(CombineProblem& problem, Visit&& visit) {
  auto& [routing, columns, weights, rows, residual, out] = problem;
  for_each_address(routing, visit);
  for (Matrix* matrix : {&weights, &rows, &residual, &out}) visit(matrix->data);
}

// A whole layer in which each slot is a GEMM of one row. A back end is given this problem only if its `fuses`
// has accepted it.
struct FewSlotsProblem {
  CombineProblem combine;  // It has no `rows`.
  int64_t hidden = 0;
  bool quantizes = false;  // Whether x and the hidden layer are quantised to E4M3, in blocks of (1, 128).
  Matrix x;
  Operand gate;
  Operand up;
  Operand down;
  Epilogue epilogue;  // Of the gate and up projections.
  Matrix down_bias;
  RouteProblem route = {};  // If it has tokens, it comes first, and writes the ids and weights of `combine`.
};

template <class Visit>
void for_each_address(FewSlotsProblem& problem, Visit&& visit) {
  auto& [combine, hidden, quantizes, x, gate, up, down, epilogue, down_bias, route] = problem;
  for_each_address(route, visit);
  for_each_address(combine, visit);
  for_each_address(epilogue, visit);
  for (Operand* weight : {&gate, &up, &down}) for_each_address(*weight, visit);
  for (Matrix* matrix : {&x, &down_bias}) visit(matrix->data);
}

// Multiplies dense fp32 values by one factor and rounds them to E4M3. Overflow saturates to the largest
// finite value.
struct NarrowProblem {
  int64_t count = 0;
  Matrix factor;
  std::byte* values = nullptr;
  std::byte* codes = nullptr;

  RL_HOST_DEVICE void narrow(int64_t index) const {
    constexpr uint32_t kNan = 0x7f;
    const float value = read_at<float>(values + index * int64_t{sizeof(float)}) * factor.load({}, 0, 0);
    const bool is_nan = (same_bits<uint32_t>(value) & kFloatMagnitude) > kFloatExponent;
    write_at(codes + index, static_cast<uint8_t>(is_nan ? kNan : E4m3::round(value)));
  }
};

template <class Visit>
void for_each_address(NarrowProblem& problem, Visit&& visit) {
  auto& [count, factor, values, codes] = problem;
  for (std::byte** address : {&factor.data, &values, &codes}) visit(*address);
}

}  // namespace ridgeline
