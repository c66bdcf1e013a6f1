// What the three attention operations share: their attributes, their checks and the start of their problem.
#pragma once

#include "dispatch/program.h"

namespace ridgeline::attention {

// Each schema's inputs begin with these.
enum Input : uint8_t { kQ, kK, kV, kSinks, kOwnInputs };

// An infinite scale means 1 / sqrt(head_dim), a window side of -1 has no limit, and a softcap of 0 is off.
enum Attribute : uint8_t { kCausal, kScale, kWindow, kSoftcap, kReturnLse };
inline constexpr AttributeSpec kAttributes[] = {
    AttributeSpec::flag("is_causal"), AttributeSpec::real("scale"), AttributeSpec::integers("window"),
    AttributeSpec::real("softcap"), AttributeSpec::flag("return_lse")};

inline constexpr ResultSpec kResults[] = {{}, {.name = "lse", .kind = ArrayKind::kPlain}};

// Where an array has each axis, counted from the end. The last axis is head_dim, and an axis past the array's
// rank has size 1.
struct Layout {
  int batch;
  int head;
  int row;
};
inline constexpr Layout kHeadsFirst{.batch = 3, .head = 2, .row = 1};
inline constexpr Layout kRowsFirst{.batch = 3, .head = 1, .row = 2};

struct Layouts {
  Layout queries;  // The results have this layout too.
  Layout keys;
};

// Checks all but the batch axes. `rows` is the result's shape without its last axis.
void check_heads(const Arguments& arguments, Layouts layouts, const Dims& rows);

// The result's axes lie in memory in the same order as q's.
ResultTypes result_types(const Arguments& arguments, const Sizes& rows);

// The shape rule of the varlen and paged forms, whose result has q's shape apart from head_dim.
ResultTypes infer_from_queries(const Arguments& arguments);

void adapt_c_fields(CFields& fields);

// The tensor may lack the last `missing_axes` of the layout, as the log-sum-exp does.
Matrix matrices_of(const Tensor& tensor, Layout layout, int missing_axes = 0);

// A dense problem, which covers only the last of the batch axes.
AttentionProblem problem_of(const Arguments& arguments, Layouts layouts);

// Throws unless the count is small enough for the kernels' 32-bit indices.
void check_count(std::string_view what, double count);

}  // namespace ridgeline::attention
