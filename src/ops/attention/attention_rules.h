// What the attention operations share: their attributes, their checks and the start of their problem.
#pragma once

#include "dispatch/program.h"

namespace ridgeline::attention {

// Each schema's inputs begin with these.
enum Input : uint8_t { kQ, kK, kV, kSinks, kOwnInputs };

// An infinite scale means 1 / sqrt(head_dim), a window side of -1 has no limit, and a softcap of 0 is off.
enum Attribute : uint8_t { kCausal, kScale, kWindow, kSoftcap, kReturnLse, kOutDtype, kQuantizeInput };
inline constexpr std::array<std::string_view, 2> kInputFormats = {"none", kFormatNames[0]};
inline constexpr AttributeSpec kAttributes[] = {AttributeSpec::flag("is_causal"),
                                                AttributeSpec::real("scale"),
                                                AttributeSpec::integers("window"),
                                                AttributeSpec::real("softcap"),
                                                AttributeSpec::flag("return_lse"),
                                                AttributeSpec::choice("out_dtype", kOutDtypeChoices),
                                                AttributeSpec::choice("quantize_input", kInputFormats)};

inline constexpr ResultSpec kResults[] = {{.kind = ArrayKind::kPlain},
                                          {.name = "lse", .kind = ArrayKind::kPlain}};

// Where an array has each axis, counted from the end. The last axis is head_dim, and an axis past the array's
// rank has size 1.
struct Layout {
  int batch;
  int head;
  int row;
};
inline constexpr Layout kHeadsFirst{.batch = 3, .head = 2, .row = 1};
inline constexpr Layout kRowsFirst{.batch = 3, .head = 1, .row = 2};
inline constexpr Layout kOneToken{.batch = 2, .head = 1, .row = 3};

struct Layouts {
  Layout queries;  // The results have this layout too.
  Layout keys;
};

// Checks all but the batch axes. `rows` is the result's shape without its last axis.
void check_heads(const Arguments& arguments, Layouts layouts, const Dims& rows);

// Orders the result's axes like q's strides, but with head_dim contiguous. Axes along which q is broadcast
// keep their places.
AxisOrder order_following(const Tensor& q, int rank);

// The result's axes lie in memory in the same order as q's.
ResultTypes result_types(const Arguments& arguments, const Sizes& rows);

// The shape rule of the varlen and paged forms, whose result has q's shape apart from head_dim.
ResultTypes infer_from_queries(const Arguments& arguments);

void adapt_c_scale(CFields& fields);
void adapt_c_fields(CFields& fields);

// The tensor may lack the last `missing_axes` of the layout, as the log-sum-exp does.
Matrix matrices_of(const Tensor& tensor, Layout layout, int missing_axes = 0);

// Whether a problem can hold the tensor: it is FP8, and one floating-point scale covers each row of a head.
bool has_row_scales(const Tensor& tensor);

// The scales of a tensor that has_row_scales. A plain tensor's are absent.
Matrix scales_of(const Tensor& tensor, Layout layout);

// The dtype of the result, which is also that of every plain operand.
Dtype working_dtype(const Arguments& arguments);

// A dense problem, which covers only the last of the batch axes.
AttentionProblem problem_of(const Arguments& arguments, Layouts layouts);

// Throws unless the count is small enough for the kernels' 32-bit indices.
void check_count(std::string_view what, double count);

// `axes` names the axes that the tensor must have.
void check_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes);

// In these four, the cache's first axes are [pages, page_size].
void check_paging(const Tensor& k_cache, const Tensor& table, int64_t sequences);
// The most keys that a sequence can have.
int capacity_of(const Tensor& cache, const Tensor& table);
// The lengths are left absent.
Paging paging_of(const Tensor& cache, const Tensor& table);
void add_paging(AttentionProblem& problem, const Tensor& cache, const Tensor& table, const Tensor& lengths);

}  // namespace ridgeline::attention
