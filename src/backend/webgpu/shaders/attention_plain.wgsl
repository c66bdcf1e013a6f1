// Fused attention in fp32 arithmetic, for any head_dim. 16 x 16 threads take 64 queries and 64 keys at a time. A
// thread holds 4 x 4 scores, and for its 4 queries 4 x COLUMN_BLOCKS columns of the result.
//
// A value whose weight is 0 is skipped, since a hidden one may be NaN. The matrix kernel cannot skip it, so with
// `p.repairs` this kernel follows that one, and recomputes the tiles in which it finds a NaN.

const DIM_STEP = 16;
const PITCH = 17;
// It holds DIM_STEP columns of the queries and of the keys, both transposed, or else VALUE_KEYS values.
var<workgroup> stage: array<vec4f, 2 * DIM_STEP * PITCH>;
const VALUE_KEYS = select(32 / COLUMN_BLOCKS, 8, COLUMN_BLOCKS == 3);
// For each key, the weights of the queries, four to an element.
var<workgroup> weights: array<vec4f, KEYS * PITCH>;
var<workgroup> exchanged: array<vec4f, 256>;
var<workgroup> found_nan: atomic<u32>;
var<workgroup> needs_repair: u32;

fn has_nan(work: Work, thread: i32) -> bool {
  if (thread == 0) { atomicStore(&found_nan, 0u); }
  workgroupBarrier();
  for (var column = thread % 4 * 4; column < p.head_dim_v; column += 16) {
    if (any(is_nan(out_load4(result_elements(work, thread / 4, column))))) { atomicStore(&found_nan, 1u); }
  }
  workgroupBarrier();
  if (thread == 0) { needs_repair = atomicLoad(&found_nan); }
  return workgroupUniformLoad(&needs_repair) != 0u;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let work = uniform_work(id, thread);
  if (work.rows < 1) { return; }
  if (p.repairs != 0) {
    if (!has_nan(work, thread)) { return; }
  }
  let own_rows = thread / 16;
  let own_columns = thread % 16;

  // A result of more than 256 columns takes several passes over the keys.
  for (var first_column = 0; first_column < max(p.head_dim_v, 1); first_column += COLUMN_BLOCKS * 64) {
    // Each component is one of the thread's queries. The sum is only this thread's share.
    var row_max = vec4f(LOWEST);
    var row_sum = vec4f();
#for i 4
  #for c COLUMN_BLOCKS
    var acc${i}_${c} = vec4f();
  #end
#end
    for (var key = work.key_begin; key < work.key_end; key += KEYS) {
#for i 4
      var scores${i} = vec4f();
#end
      for (var dim = 0; dim < p.head_dim; dim += DIM_STEP) {
        // 64 threads transpose a 4 x 4 block of the queries each, and 64 one of the keys.
        let block_row = thread % 64 / 4 * 4;
        let block_dim = thread % 4 * 4;
        var block = mat4x4f();
        if (thread < 64) {
#for i 4
          block[${i}] = q_load4(query_elements(work, block_row + ${i}, dim + block_dim));
#end
        } else if (thread < 128) {
#for i 4
          block[${i}] = k_load4(key_elements(work, key + block_row + ${i}, dim + block_dim));
#end
        }
        workgroupBarrier();
        if (thread < 128) {
          block = transpose(block);
#for i 4
          stage[(thread / 64 * DIM_STEP + block_dim + ${i}) * PITCH + block_row / 4] = block[${i}];
#end
        }
        workgroupBarrier();
        for (var step = 0; step < min(DIM_STEP, p.head_dim - dim); step += 4) {
#for s 4
          let queries${s} = stage[(step + ${s}) * PITCH + own_rows];
          let keys${s} = stage[(DIM_STEP + step + ${s}) * PITCH + own_columns];
  #for i 4
          scores${i} = fma(vec4f(queries${s}[${i}]), keys${s}, scores${i});
  #end
#end
        }
      }

#for i 4
      scores${i} = capped_scores(scores${i});
#end
      if (!sees_whole_block(work, key)) {
#for i 4
        scores${i} = masked_scores(work, own_rows * 4 + ${i}, key + own_columns * 4, scores${i});
#end
      }
      exchanged[thread] = vec4f(max_of(scores0), max_of(scores1), max_of(scores2), max_of(scores3));
      workgroupBarrier();
      var new_max = row_max;
      for (var other = 0; other < 16; other++) { new_max = max(new_max, exchanged[own_rows * 16 + other]); }
      let rescale = weights_of(row_max, new_max);
      row_max = new_max;
      row_sum *= rescale;
      let by_key = transpose(mat4x4f(scores0, scores1, scores2, scores3));
#for i 4
      let weights${i} = weights_of(by_key[${i}], row_max);
      row_sum += weights${i};
      weights[(own_columns * 4 + ${i}) * PITCH + own_rows] = weights${i};
  #for c COLUMN_BLOCKS
      acc${i}_${c} *= rescale[${i}];
  #end
#end

      for (var first = 0; first < min(KEYS, work.key_end - key); first += VALUE_KEYS) {
        workgroupBarrier();
        for (var i = thread; i < VALUE_KEYS * COLUMN_BLOCKS * 16; i += 256) {
          let column = first_column + i % (COLUMN_BLOCKS * 16) * 4;
          stage[i] = v_load4(value_elements(work, key + first + i / (COLUMN_BLOCKS * 16), column));
        }
        workgroupBarrier();
        for (var step = 0; step < VALUE_KEYS; step++) {
          let weight = weights[(first + step) * PITCH + own_rows];
#for c COLUMN_BLOCKS
          let value${c} = stage[(step * COLUMN_BLOCKS + ${c}) * 16 + own_columns];
#end
#for i 4
          if (HIDES_KEYS == 0 || bitcast<u32>(weight[${i}]) != 0u) {
  #for c COLUMN_BLOCKS
            acc${i}_${c} = fma(vec4f(weight[${i}]), value${c}, acc${i}_${c});
  #end
          }
#end
        }
      }
    }

    workgroupBarrier();
    exchanged[thread] = row_sum;
    workgroupBarrier();
    var total = vec4f();
    for (var other = 0; other < 16; other++) { total += exchanged[own_rows * 16 + other]; }
    for (var i = 0; i < 4; i++) {
      let factor = finish_softmax(work, own_rows * 4 + i, row_max[i], total[i], own_columns == 0);
#for c COLUMN_BLOCKS
      let acc${c} = select(select(acc0_${c}, acc1_${c}, i == 1), select(acc2_${c}, acc3_${c}, i == 3), i > 1);
      write_result(work, own_rows * 4 + i, first_column + ${c} * 64 + own_columns * 4, acc${c}, factor);
#end
    }
  }
}
