// Fused attention in fp32 arithmetic, for any head_dim. A group of LANES threads shares four queries. Each of
// them holds 4 x 8 scores, and 4 x VECTORS vectors of four columns of the result. Keys and values pass through
// one stage of workgroup memory, and each stage is loaded into registers while the one before it is multiplied.
//
// A hidden value may be NaN, so where keys are hidden a value whose weight is 0 is skipped. The matrix kernel
// cannot skip it, so with `p.repairs` this kernel follows that one, and recomputes the tiles that have a NaN.

const THREADS = 128;
const GROUPS = THREADS / LANES;  // Group g has the rows g, g + GROUPS, and so on.
const HALF_KEYS = 4 * LANES;  // The keys of a block for which the lanes hold their first four scores.

// A stage is DIM_VECTORS vectors of each key of the block, or else VALUE_KEYS values. An odd pitch spreads the
// rows over the banks.
const DIM_VECTORS = 4 * THREADS / KEYS;
const KEY_PITCH = DIM_VECTORS + 1;
const VALUE_KEYS = min(GROUPS, HALF_KEYS);
const VALUE_PITCH = LANES * VECTORS;
var<workgroup> stage: array<vec4f, KEYS * KEY_PITCH>;

// For each of HALF_KEYS keys, the weights of a group's queries. Lanes also exchange maxima and sums here.
const WEIGHT_PITCH = GROUPS + max(8 / LANES, 1);
var<workgroup> weights: array<vec4f, HALF_KEYS * WEIGHT_PITCH>;

// The queries keep their own dtype. If they do not fit, this holds only the columns of the current stage.
#if NARROW_QUERIES
var<workgroup> queries: array<vec2u, QUERY_BYTES / 8>;
fn query_vector(index: i32) -> vec4f { return q_decode4(vec4u(queries[index], 0u, 0u)); }
fn put_query_vector(index: i32, raw: vec4u) { queries[index] = raw.xy; }
#else
var<workgroup> queries: array<vec4u, QUERY_BYTES / 16>;
fn query_vector(index: i32) -> vec4f { return q_decode4(queries[index]); }
fn put_query_vector(index: i32, raw: vec4u) { queries[index] = raw; }
#end

var<workgroup> found_nan: atomic<u32>;
var<workgroup> needs_repair: u32;

fn has_nan(work: Work, thread: i32) -> bool {
  if (thread == 0) { atomicStore(&found_nan, 0u); }
  workgroupBarrier();
  for (var row = thread / LANES; row < ROWS; row += GROUPS) {
    for (var column = thread % LANES * 4; column < p.head_dim_v; column += LANES * 4) {
      if (any(is_nan(out_load4(result_elements(work, row, column))))) { atomicStore(&found_nan, 1u); }
    }
  }
  workgroupBarrier();
  if (thread == 0) { needs_repair = atomicLoad(&found_nan); }
  return workgroupUniformLoad(&needs_repair) != 0u;
}

fn load_queries(work: Work, thread: i32, first_vector: i32, vectors: i32) {
  for (var vector = thread % LANES; vector < vectors; vector += LANES) {
#for i 4
    let raw${i} = q_raw4(query_elements(work, thread / LANES + ${i} * GROUPS, (first_vector + vector) * 4));
#end
#for i 4
    put_query_vector((thread / LANES + ${i} * GROUPS) * (vectors | 1) + vector, raw${i});
#end
  }
}

fn raw_keys(work: Work, key: i32, first_vector: i32, n: i32) -> vec4u {
  return k_raw4(key_elements(work, key + n / DIM_VECTORS, (first_vector + n % DIM_VECTORS) * 4));
}

fn raw_values(work: Work, key: i32, first_column: i32, n: i32) -> vec4u {
  let own_key = select(work.key_end, key + n / VALUE_PITCH, n < VALUE_KEYS * VALUE_PITCH);
  return v_raw4(value_elements(work, own_key, first_column + n % VALUE_PITCH * 4));
}

// A lane has four neighbouring keys of each half. In workgroup memory, neighbouring lanes' keys are neighbours.
fn slot_of(key: i32) -> i32 { return key / HALF_KEYS * HALF_KEYS + key % 4 * LANES + key % HALF_KEYS / 4; }

fn add_dot(a: vec4f, b: vec4f, sum: f32) -> f32 { return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum)))); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local % THREADS);
  let work = uniform_work(id, thread);
  if (work.rows < 1) { return; }
  if (p.repairs != 0) {
    if (!has_nan(work, thread)) { return; }
  }
  let group = thread / LANES;
  let lane = thread % LANES;
  let dim_vectors = max(ceil_div(p.head_dim, 4), 1);
  let query_pitch = select(DIM_VECTORS, dim_vectors, p.holds_queries != 0) | 1;
  if (p.holds_queries != 0) { load_queries(work, thread, 0, dim_vectors); }

  // A result of more than 256 columns takes several passes over the keys.
  for (var first_column = 0; first_column < max(p.head_dim_v, 1); first_column += VALUE_PITCH * 4) {
    // Each component is one of the thread's queries. The sum is only this thread's share.
    var row_max = vec4f(LOWEST);
    var row_sum = vec4f();
#for i 4
    var raw${i} = raw_keys(work, work.key_begin, 0, thread + ${i} * THREADS);
  #for c VECTORS
    var acc${i}_${c} = vec4f();
  #end
#end
    for (var key = work.key_begin; key < work.key_end; key += KEYS) {
#for h 2
  #for i 4
      var scores${h}_${i} = vec4f();
  #end
#end
      for (var first = 0; first < dim_vectors; first += DIM_VECTORS) {
        workgroupBarrier();
#for i 4
        stage[slot_of((thread + ${i} * THREADS) / DIM_VECTORS) * KEY_PITCH + thread % DIM_VECTORS] = k_decode4(raw${i});
#end
        if (p.holds_queries == 0) { load_queries(work, thread, first, DIM_VECTORS); }
        workgroupBarrier();
        if (first + DIM_VECTORS < dim_vectors) {
#for i 4
          raw${i} = raw_keys(work, key, first + DIM_VECTORS, thread + ${i} * THREADS);
#end
        } else {
#for i VECTORS
          raw${i} = raw_values(work, key, first_column, thread + ${i} * THREADS);
#end
        }
        let own_queries = group * query_pitch + first * p.holds_queries;
        for (var step = 0; step < min(DIM_VECTORS, dim_vectors - first); step++) {
#for i 4
          let query${i} = query_vector(own_queries + ${i} * GROUPS * query_pitch + step);
#end
#for h 2
  #for j 4
          let key${h}_${j} = stage[(${h} * HALF_KEYS + ${j} * LANES + lane) * KEY_PITCH + step];
    #for i 4
          scores${h}_${i}[${j}] = add_dot(query${i}, key${h}_${j}, scores${h}_${i}[${j}]);
    #end
  #end
#end
        }
      }

      let sees_all = sees_whole_block(work, key);
#for h 2
  #for i 4
      scores${h}_${i} = capped_scores(scores${h}_${i});
  #end
      if (!sees_all) {
  #for i 4
        scores${h}_${i} = masked_scores(work, group + ${i} * GROUPS, key + ${h} * HALF_KEYS + lane * 4, scores${h}_${i});
  #end
      }
      let by_key${h} = transpose(mat4x4f(scores${h}_0, scores${h}_1, scores${h}_2, scores${h}_3));
      let highest${h} = max(max(by_key${h}[0], by_key${h}[1]), max(by_key${h}[2], by_key${h}[3]));
#end
      weights[lane * WEIGHT_PITCH + group] = max(highest0, highest1);
      workgroupBarrier();
      var new_max = row_max;
      for (var other = 0; other < LANES; other++) { new_max = max(new_max, weights[other * WEIGHT_PITCH + group]); }
      let rescale = weights_of(row_max, new_max);
      row_max = new_max;
      row_sum *= rescale;
#for i 4
  #for c VECTORS
      acc${i}_${c} *= rescale[${i}];
  #end
#end

      let keys = min(KEYS, work.key_end - key);
      for (var first = 0; first < keys; first += VALUE_KEYS) {
        workgroupBarrier();
        if (first % HALF_KEYS == 0) {
#for j 4
          let weights${j} = weights_of(select(by_key0[${j}], by_key1[${j}], first > 0), row_max);
          row_sum += weights${j};
          weights[(${j} * LANES + lane) * WEIGHT_PITCH + group] = weights${j};
#end
        }
#for i VECTORS
        stage[thread + ${i} * THREADS] = v_decode4(raw${i});
#end
        workgroupBarrier();
        if (first + VALUE_KEYS < keys) {
#for i VECTORS
          raw${i} = raw_values(work, key + first + VALUE_KEYS, first_column, thread + ${i} * THREADS);
#end
        } else {
#for i 4
          raw${i} = raw_keys(work, key + KEYS, 0, thread + ${i} * THREADS);
#end
        }
#if HIDES_KEYS
        if (!sees_all) {
          for (var step = 0; step < VALUE_KEYS; step++) {
            let weight = weights[slot_of(first % HALF_KEYS + step) * WEIGHT_PITCH + group];
  #for i 4
            if (bitcast<u32>(weight[${i}]) != 0u) {
    #for c VECTORS
              acc${i}_${c} = fma(vec4f(weight[${i}]), stage[step * VALUE_PITCH + ${c} * LANES + lane], acc${i}_${c});
    #end
            }
  #end
          }
          continue;
        }
#end
        for (var step = 0; step < VALUE_KEYS / 4; step++) {
#for j 4
          let weight${j} = weights[(${j} * LANES + first % HALF_KEYS / 4 + step) * WEIGHT_PITCH + group];
  #for c VECTORS
          let value${j}_${c} = stage[(step * 4 + ${j}) * VALUE_PITCH + ${c} * LANES + lane];
    #for i 4
          acc${i}_${c} = fma(vec4f(weight${j}[${i}]), value${j}_${c}, acc${i}_${c});
    #end
  #end
#end
        }
      }
    }

    workgroupBarrier();
    weights[lane * WEIGHT_PITCH + group] = row_sum;
    workgroupBarrier();
    var total = vec4f();
    for (var other = 0; other < LANES; other++) { total += weights[other * WEIGHT_PITCH + group]; }
    for (var i = 0; i < 4; i++) {
      let factor = finish_softmax(work, group + i * GROUPS, row_max[i], total[i], lane == 0);
#for c VECTORS
      let acc${c} = select(select(acc0_${c}, acc1_${c}, i == 1), select(acc2_${c}, acc3_${c}, i == 3), i > 1);
      write_result(work, group + i * GROUPS, first_column + (${c} * LANES + lane) * 4, acc${c}, factor);
#end
    }
  }
}
