// What the three attention operations share: their attributes, their checks and the start of their problem.
#pragma once

#include "dispatch/program.h"

namespace ridgeline::attention {

// Each schema's inputs begin with these.
enum Input : uint8_t { kQ, kK, kV, kSinks, kOwnInputs };

// An infinite scale means 1 / sqrt(depth), a side of -1 has no limit, and a cap of 0 is none.
enum Attribute : uint8_t { kCausal, kScale, kLeft, kRight, kSoftcap, kReturnLse };
inline constexpr AttributeSpec kAttributes[] = {{"is_causal"},    {"scale"},   {"window_left"},
                                                {"window_right"}, {"softcap"}, {"return_lse"}};

// Where an array has each axis, counted from the end. The last holds a row's values, and an axis past the
// array's rank has size 1.
struct Layout {
  int batch;
  int head;
  int row;
};
inline constexpr Layout kHeadsFirst{.batch = 3, .head = 2, .row = 1};
inline constexpr Layout kRowsFirst{.batch = 3, .head = 1, .row = 2};

struct Layouts {
  Layout queries;  // And the results.
  Layout keys;
};

// Checks all but the batch axes. `shape` is q's, with those as they are in the result.
ResultSpec check_heads(const Operation& operation, const Arguments& arguments, Layouts layouts, Dims shape);

// Of a tensor that lacks its last `missing_axes`.
Matrix matrices_of(const Tensor& tensor, Layout layout, int missing_axes = 0);

// A dense problem, with the last batch axis alone.
AttentionProblem problem_of(const Arguments& arguments, Layouts layouts);

// Of rows, in all heads and sequences together.
void check_count(std::string_view what, double count);

}  // namespace ridgeline::attention
