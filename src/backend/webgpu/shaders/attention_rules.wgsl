// What the two attention kernels share: a workgroup's queries, the keys that they see, and their scores. The
// arrays' axes are (batch or page, head, row, column). See problem/attention/problem.h.

var<workgroup> shared_work: Work;

fn query_start(sequence: i32) -> i32 { return i32(query_starts_bits(query_starts_at(0, 0, 0, sequence))); }
fn key_start(sequence: i32) -> i32 { return i32(key_starts_bits(key_starts_at(0, 0, 0, sequence))); }

// Packed sequence s has the tiles from `query_start(s) / ROWS + s` on, of which the last may be empty.
fn packed_sequence_of(tile: i32) -> i32 {
  var low = 0;
  var high = p.sequences - 1;
  while (low < high) {
    let middle = (low + high + 1) / 2;
    if (query_start(middle) / ROWS + middle <= tile) { low = middle; } else { high = middle - 1; }
  }
  return low;
}

fn find_work(workgroup: i32) -> Work {
  // The last queries see the most keys under a causal mask, so they start first.
  let tile = p.tiles - 1 - workgroup % p.tiles;
  var work = Work();
  work.result_batch = workgroup / p.tiles / p.heads;
  work.batch = work.result_batch / p.splits;
  work.head = workgroup / p.tiles % p.heads;
  work.first_row = tile * ROWS;
  work.keys = p.keys;
  work.table_row = work.batch;
  work.rows = p.queries - work.first_row;
  var query = p.first_query + work.first_row;
  var queries = p.all_queries;
  var has_keys = true;
  if (query_starts_present) {
    let sequence = packed_sequence_of(tile);
    let start = query_start(sequence);
    query = (tile - start / ROWS - sequence) * ROWS;
    queries = query_start(sequence + 1) - start;
    work.table_row = sequence - 1;
    work.first_row = start + query;
    work.rows = queries - query;
    has_keys = sequence > 0 && sequence < p.sequences - 1;
    if (key_starts_present) {
      work.first_key_row = key_start(sequence);
      work.keys = key_start(sequence + 1) - work.first_key_row;
    }
  }
  if (!has_keys) {
    work.keys = 0;
  } else if (PAGED != 0) {
    work.keys = lengths_clamped(lengths_at(0, 0, 0, work.table_row), p.keys);
  }
  work.rows = min(work.rows, ROWS);
  work.position = query + select(0, work.keys - queries, p.aligns_ends != 0);
  // Blocks start at multiples of KEYS, so that a query's bits do not depend on its neighbours.
  work.key_begin = max(work.position - p.left, 0) / KEYS * KEYS;
#if SPLIT
  // The splits share the keys that the sequence really has. Each sees none past its own.
  let split_keys = ceil_div(work.keys, p.splits * SPLIT_GRANULE) * SPLIT_GRANULE;
  let split_begin = work.result_batch % p.splits * split_keys;
  work.key_begin = max(work.key_begin, split_begin);
  work.keys = min(work.keys, split_begin + split_keys);
#end
  work.key_end = min(work.position + work.rows + p.right, work.keys);
  return work;
}

// Barriers need control flow that the compiler knows to be uniform, which values from storage are not.
fn uniform_work(id: vec3u, thread: i32) -> Work {
  if (thread == 0) {
    shared_work = Work();
    if (workgroup_index(id) < p.workgroups) { shared_work = find_work(workgroup_index(id)); }
  }
  return workgroupUniformLoad(&shared_work);
}

fn query_elements(work: Work, row: i32, column: i32) -> Elements {
  return q_row(work.batch, work.head, work.first_row + row, column, select(0, p.head_dim, row < work.rows));
}

// The (batch or page, row) of a key in k and v.
fn key_place(work: Work, key: i32) -> vec2i {
#if PAGED
  if (key >= work.key_end) { return vec2i(); }
  let page = table_clamped(table_at(0, 0, work.table_row, key >> u32(p.page_shift)), p.pages - 1);
  return vec2i(page, key & ((1i << u32(p.page_shift)) - 1));
#else
  return vec2i(work.batch, work.first_key_row + key);
#end
}

fn key_elements(work: Work, key: i32, column: i32) -> Elements {
  let place = key_place(work, key);
  return k_row(place.x, work.head / p.group_size, place.y, column, select(0, p.head_dim, key < work.key_end));
}

fn value_elements(work: Work, key: i32, column: i32) -> Elements {
  let place = key_place(work, key);
  return v_row(place.x, work.head / p.group_size, place.y, column, select(0, p.head_dim_v, key < work.key_end));
}

fn capped_scores(dots: vec4f) -> vec4f {
#if SOFTCAP
  let x = dots * (p.scale / p.softcap);
  let decay = exp2(-2.0 * LOG2_E * abs(x));
  return select(sign(x) * (1.0 - decay) / (1.0 + decay), x, is_nan(x)) * (p.softcap * SCORE_UNIT);
#else
  return dots * (p.scale * SCORE_UNIT);
#end
}

// Whether every query of the workgroup sees every key of the block that starts at `key`.
fn sees_whole_block(work: Work, key: i32) -> bool {
  return !mask_present && key >= work.position + work.rows - 1 - p.left &&
         key + KEYS <= min(work.position + 1 + p.right, work.keys);
}

// One query's scores for four keys. A hidden key scores -inf, even if its dot product is NaN.
fn masked_scores(work: Work, row: i32, key: i32, scores: vec4f) -> vec4f {
  let keys = key + vec4i(0, 1, 2, 3);
  let position = work.position + row;
  var seen = (keys >= vec4i(position - p.left)) & (keys < vec4i(min(position + 1 + p.right, work.keys)));
  var masked = scores;
  if (mask_present) {
    let raw = mask_raw4(mask_row(work.batch, work.head, work.first_row + row, key, select(0, work.keys, row < work.rows)));
    if (mask_bytes == 1) {
      seen &= raw != vec4u();
    } else {
      seen &= bitcast<vec4u>(mask_decode4(raw)) != vec4u(0xff800000u);
      masked += mask_decode4(raw);
    }
  }
  return select(vec4f(negative_infinity()), masked, seen);
}
