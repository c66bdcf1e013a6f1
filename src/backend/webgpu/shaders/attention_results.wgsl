// How the attention kernels and the merge of split keys turn a row's accumulators into its result.

struct Work {
  batch: i32,
  head: i32,
  table_row: i32,
  first_row: i32,  // In q and the results.
  rows: i32,  // Under 1 if there is nothing to do.
  position: i32,  // Of the first query, among its sequence's keys.
  first_key_row: i32,
  keys: i32,  // Of the whole sequence.
  key_begin: i32,  // The keys that any of these queries sees.
  key_end: i32,
  result_batch: i32,  // Each split of the keys has its own batches of partial results.
}

// Scores are kept as base-2 logarithms, unless a mask is added: the least float32 must not overflow.
const SCORE_UNIT = select(LOG2_E, 1.0, MASKED != 0);

// exp(score - row_max). A row's maximum starts at LOWEST, so it is always finite.
fn weights_of(scores: vec4f, row_max: vec4f) -> vec4f { return exp2((scores - row_max) * (LOG2_E / SCORE_UNIT)); }

// Returns the factor that normalises a row's accumulators, and writes its log-sum-exp if `writes`. A sink counts
// as one more score. If the factor is 0, the result is 0 whatever the accumulators hold.
//
// A split of the keys leaves its accumulators as they are, and writes the row's maximum and sum for the merge.
fn finish_softmax(work: Work, row: i32, row_max: f32, row_sum: f32, writes: bool) -> f32 {
#if SPLIT
  if (writes && row < work.rows) {
    lse_store(lse_at(work.result_batch, work.head, work.first_row + row, 0), row_max);
    lse_store(lse_at(work.result_batch, work.head, work.first_row + row, 1), row_sum);
  }
  return select(1.0, 0.0, bitcast<u32>(row_sum) == 0u);
#else
  var sink = negative_infinity();
  if (sinks_present) { sink = sinks_load(sinks_at(0, work.head, 0, 0)); }
  var factor = 0.0;
  var log_sum_exp = sink;
  if (bitcast<u32>(row_sum) != 0u) {
    let most = max(row_max, sink * SCORE_UNIT);
    let shares = weights_of(vec4f(row_max, sink * SCORE_UNIT, most, most), vec4f(most));
    let total = row_sum * shares.x + shares.y;
    factor = shares.x / total;
    log_sum_exp = most / SCORE_UNIT + log2(total) / LOG2_E;
  }
  if (writes && row < work.rows) { lse_store(lse_at(work.batch, work.head, work.first_row + row, 0), log_sum_exp); }
  return factor;
#end
}

fn result_elements(work: Work, row: i32, column: i32) -> Elements {
  return out_row(work.result_batch, work.head, work.first_row + row, column, select(0, p.head_dim_v, row < work.rows));
}

fn write_result(work: Work, row: i32, column: i32, acc: vec4f, factor: f32) {
  out_store4(result_elements(work, row, column), select(acc * factor, vec4f(), bitcast<u32>(factor) == 0u));
}
