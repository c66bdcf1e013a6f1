// Every address that a problem holds, null ones included. The structured bindings stop compiling when a field
// is added, so that none can be left out unnoticed.
#pragma once

#include "problem/problem.h"

namespace ridgeline {

template <class Visit>
void for_each_address(Operand& operand, Visit&& visit) {
  auto& [values, scales, global_scale, block_rows, block_columns, packs_rows, pdl_safe, first_row, row_step] =
      operand;
  for (Matrix* matrix : {&values, &scales, &global_scale}) visit(matrix->data);
}

template <class Visit>
void for_each_address(Epilogue& epilogue, Visit&& visit) {
  auto& [alpha, bias_scale, residual_scale, activation, relu_after_residual, bias, bias_up, residual] =
      epilogue;
  for (Matrix* matrix : {&bias, &bias_up, &residual}) visit(matrix->data);
}

template <class Visit>
void for_each_address(GemmProblem& problem, Visit&& visit) {
  auto& [m, n, k, batch_sizes, a, b, b_up, out, out_scales, epilogue, groups, a_repeats] = problem;
  for (Operand* operand : {&a, &b, &b_up}) for_each_address(*operand, visit);
  for (Matrix* matrix : {&out, &out_scales}) visit(matrix->data);
  for_each_address(epilogue, visit);
  auto& [layout, fills_gaps, pdl_safe, count, alignment, indices, sizes, sources, source_repeats, source_rows,
         padded_scale_rows, expected_rows] = groups;
  for (Indices* array : {&indices, &sizes, &sources}) visit(array->data);
}

template <class Visit>
void for_each_address(FillProblem& problem, Visit&& visit) {
  auto& [data, dtype, bits, run_length, rank, sizes, strides] = problem;
  visit(data);
}

template <class Visit>
void for_each_address(Conversion& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, plain, quantized] = problem;
  visit(plain.data);
  for_each_address(quantized, visit);
}

template <class Visit>
void for_each_address(Routing& routing, Visit&& visit) {
  auto& [tokens, top_k, experts, first_expert, all_experts, ids, positions] = routing;
  for (Indices* array : {&ids, &positions}) visit(array->data);
}

template <class Visit>
void for_each_address(RouteProblem& problem, Visit&& visit) {
  auto& [routing, offsets, sources] = problem;
  for_each_address(routing, visit);
  for (Indices* array : {&offsets, &sources}) visit(array->data);
}

template <class Visit>
void for_each_address(CombineProblem& problem, Visit&& visit) {
  auto& [routing, columns, weights, rows, residual, out] = problem;
  for_each_address(routing, visit);
  for (Matrix* matrix : {&weights, &rows, &residual, &out}) visit(matrix->data);
}

template <class Visit>
void for_each_address(NarrowProblem& problem, Visit&& visit) {
  auto& [count, factor, values, codes] = problem;
  for (std::byte** address : {&factor.data, &values, &codes}) visit(*address);
}

template <class Visit>
void for_each_address(AttentionProblem& problem, Visit&& visit) {
  auto& [sequences, heads, kv_heads, queries, keys, head_dim, head_dim_v, left, right, aligns_ends, scale,
         softcap, q, k, v, out, log_sum_exp, mask, sinks, query_starts, key_starts, paging] = problem;
  for (Matrix* matrix : {&q, &k, &v, &out, &log_sum_exp, &mask, &sinks}) visit(matrix->data);
  auto& [table, lengths, page_count, page_shift, in_use] = paging;
  for (Indices* array : {&query_starts, &key_starts, &table, &lengths}) visit(array->data);
}

template <class Visit>
void for_each_address(BoundsProblem& problem, Visit&& visit) {
  auto& [count, queries, keys] = problem;
  for (BoundsProblem::Side* side : {&queries, &keys}) {
    auto& [given, starts, rows] = *side;
    for (Indices* array : {&given, &starts}) visit(array->data);
  }
}

template <class Visit>
void for_each_address(ConvProblem& problem, Visit&& visit) {
  auto& [windows, filters, weight, transformed, weight_pdl_safe, algorithm, out, epilogue] = problem;
  auto& [images, groups, channels, upsample, along_h, along_w, x] = windows;
  for (std::byte** address : {&x.data, &weight.data, &transformed, &out.data}) visit(*address);
  for_each_address(epilogue, visit);
}

template <class Visit>
void for_each_address(TransformProblem& problem, Visit&& visit) {
  auto& [filters, channels, weight, transformed] = problem;
  for (std::byte** address : {&weight.data, &transformed}) visit(*address);
}

template <class Visit>
void for_each_address(RowNormProblem& problem, Visit&& visit) {
  auto& [rows, columns, batch_sizes, statistic, epsilon, x, residual, weight, bias, sum, out, out_scales] =
      problem;
  for (Matrix* matrix : {&x, &residual, &weight, &bias, &sum, &out, &out_scales}) visit(matrix->data);
}

template <class Visit>
void for_each_address(GroupNormProblem& problem, Visit&& visit) {
  auto& [images, pixels, groups, channels, epsilon, activation, x, weight, bias, out] = problem;
  for (Matrix* matrix : {&x, &weight, &bias, &out}) visit(matrix->data);
}

template <class Visit>
void for_each_address(MlpProblem& problem, Visit&& visit) {
  auto& [rows, inputs, hidden, outputs, activation, x, w1, b1, w2, b2, residual, out] = problem;
  for (Matrix* matrix : {&x, &w1, &b1, &w2, &b2, &residual, &out}) visit(matrix->data);
}

template <class Visit>
void for_each_address(Stream& stream, Visit&& visit) {
  auto& [recipe, offset_is_unsigned, key, key_array, offset, start, total, low, span] = stream;
  for (Indices* array : {&key_array, &offset}) visit(array->data);
}

template <class Visit>
void for_each_address(RandomProblem& problem, Visit&& visit) {
  auto& [stream, length, runs, index_strides, out, step, run_steps] = problem;
  for_each_address(stream, visit);
  visit(out);
}

template <class Visit>
void for_each_address(RandomSumProblem& problem, Visit&& visit) {
  auto& [stream, length, out] = problem;
  for_each_address(stream, visit);
  visit(out);
}

template <class Visit>
void for_each_address(SumProblem& problem, Visit&& visit) {
  auto& [x, out, dtype, out_dtype, along_w, length, step, chunk_length, lanes, chunks, inner, outer] =
      problem;
  for (std::byte** address : {&x, &out}) visit(*address);
}

template <class Visit>
void for_each_address(Problem& problem, Visit&& visit) {
  std::visit([&](auto& kind) { for_each_address(kind, visit); }, problem);
}

}  // namespace ridgeline
