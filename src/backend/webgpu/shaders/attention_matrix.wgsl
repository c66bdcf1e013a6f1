// Fused attention on subgroup matrices. Each subgroup has one fragment's rows of queries, and keeps them and
// its accumulators in registers. The scores go through workgroup memory, where ROW_LANES lanes share a row, and
// each lane's weights overwrite its own scores.
//
// An accumulator's rows can be scaled only through workgroup memory too. So a row's maximum is raised only when
// a score passes it by more than LAG, as in FlashAttention-4, and most blocks need no rescaling.

const THREADS = ROWS / FRAGMENT * SUBGROUP_SIZE;
const ROW_LANES = SUBGROUP_SIZE / FRAGMENT;
const LANE_KEYS = KEYS / ROW_LANES;
const LAG = 8.0 / LOG2_E * SCORE_UNIT;

// Lines are padded by a chunk, which avoids bank conflicts.
const K_LINE = DIM_FRAGMENTS * OPERAND_CHUNKS;
const V_LINE = VALUE_FRAGMENTS * OPERAND_CHUNKS;
const SCORE_PITCH = KEYS / 4 + 1;
const RESULT_PITCH = ACCUMULATOR_CHUNKS + 1;
// The keys come first. Their place also takes one accumulator of each subgroup.
const V_START = max(KEYS * (K_LINE + 1), ROWS * RESULT_PITCH);
const SCORE_START = V_START + KEYS * (V_LINE + 1);
var<workgroup> memory: array<vec4u, max(SCORE_START + ROWS * SCORE_PITCH, ROWS * (K_LINE + 1))>;
// The first key of the last block in which a row asked to be rescaled.
var<workgroup> rescale_at: atomic<i32>;

fn chunk_of_keys(work: Work, key: i32, n: i32) -> vec4u {
  return k_chunk(key_elements(work, select(work.key_end, key + n / K_LINE, n < KEYS * K_LINE), n % K_LINE * CHUNK));
}

fn chunk_of_values(work: Work, key: i32, n: i32) -> vec4u {
  return v_chunk(value_elements(work, select(work.key_end, key + n / V_LINE, n < KEYS * V_LINE), n % V_LINE * CHUNK));
}

fn put_keys(n: i32, chunk: vec4u) {
  if (n < KEYS * K_LINE) { memory[n + n / K_LINE] = chunk; }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) subgroup_index: u32,
        @builtin(subgroup_invocation_id) lane: u32) {
  let subgroup = i32(subgroup_index % (ROWS / FRAGMENT));
  let thread = subgroup * SUBGROUP_SIZE + i32(lane % SUBGROUP_SIZE);
  let work = uniform_work(id, thread);
  if (work.rows < 1) { return; }
  // Neighbouring lanes take different rows, whose odd pitch spreads them over the banks.
  let row = subgroup * FRAGMENT + i32(lane) % FRAGMENT;
  let part = i32(lane) / FRAGMENT;
  let own_scores = SCORE_START + row * SCORE_PITCH + part * LANE_KEYS / 4;
  let subgroup_scores = SCORE_START + subgroup * FRAGMENT * SCORE_PITCH;
  let subgroup_results = u32(subgroup * FRAGMENT * RESULT_PITCH);

  for (var n = thread; n < ROWS * K_LINE; n += THREADS) {
    memory[n + n / K_LINE] = q_chunk(query_elements(work, n / K_LINE, n % K_LINE * CHUNK));
  }
  if (thread == 0) { atomicStore(&rescale_at, -1); }
  workgroupBarrier();
#for d DIM_FRAGMENTS
  let queries${d} = subgroupMatrixLoad<Left, row_major>(
      &memory, u32(subgroup * FRAGMENT * (K_LINE + 1) + ${d} * OPERAND_CHUNKS), u32(K_LINE + 1));
#end
  workgroupBarrier();
#for i K_LOADS
  put_keys(thread + ${i} * THREADS, chunk_of_keys(work, work.key_begin, thread + ${i} * THREADS));
#end
#for c VALUE_FRAGMENTS
  var acc${c} = Accumulator();
#end
  var row_max = LOWEST;
  var row_sum = 0.0;  // Only this lane's share.
  workgroupBarrier();

  for (var key = work.key_begin; key < work.key_end; key += KEYS) {
#for i V_LOADS
    let values${i} = chunk_of_values(work, key, thread + ${i} * THREADS);
#end
#for i K_LOADS
    let next_keys${i} = chunk_of_keys(work, key + KEYS, thread + ${i} * THREADS);
#end
#for j KEY_FRAGMENTS
    var dots${j} = Accumulator();
  #for d DIM_FRAGMENTS
    dots${j} = subgroupMatrixMultiplyAccumulate(queries${d}, subgroupMatrixLoad<Right, col_major>(
        &memory, u32(${j} * FRAGMENT * (K_LINE + 1) + ${d} * OPERAND_CHUNKS), u32(K_LINE + 1)), dots${j});
  #end
    subgroupMatrixStore<row_major>(&memory, u32(subgroup_scores + ${j} * ACCUMULATOR_CHUNKS), dots${j}, u32(SCORE_PITCH));
#end
    workgroupBarrier();

#for i LANE_VECTORS
    var scores${i} = capped_scores(bitcast<vec4f>(memory[own_scores + ${i}]));
#end
    if (!sees_whole_block(work, key)) {
#for i LANE_VECTORS
      scores${i} = masked_scores(work, row, key + part * LANE_KEYS + ${i} * 4, scores${i});
#end
    }
    var highest = scores0;
#for i LANE_VECTORS
    highest = max(highest, scores${i});
#end
    var block_max = max_of(highest);
    for (var distance = u32(FRAGMENT); distance < u32(SUBGROUP_SIZE); distance *= 2u) {
      block_max = max(block_max, subgroupShuffleXor(block_max, distance));
    }
    var rescale = 1.0;
    if (block_max > row_max + LAG) {
      rescale = weights_of(vec4f(row_max), vec4f(block_max)).x;
      row_max = block_max;
      if (key > work.key_begin) { atomicStore(&rescale_at, key); }
    }
    var sums = vec4f();
#for i LANE_VECTORS
    scores${i} = weights_of(scores${i}, vec4f(row_max));
    sums += scores${i};
#end
    row_sum = row_sum * rescale + sum_of(sums);
    let weights = array(
#for i LANE_VECTORS
        scores${i},
#end
    );
#for i LANE_CHUNKS
  #if HALF_OPERANDS
    memory[own_scores + ${i}] = vec4u(bitcast<vec2u>(vec4h(weights[2 * ${i}])), bitcast<vec2u>(vec4h(weights[2 * ${i} + 1])));
  #else
    memory[own_scores + ${i}] = bitcast<vec4u>(weights[${i}]);
  #end
#end
#for i V_LOADS
    if (thread + ${i} * THREADS < KEYS * V_LINE) {
      memory[V_START + thread + ${i} * THREADS + (thread + ${i} * THREADS) / V_LINE] = values${i};
    }
#end

    if (workgroupUniformLoad(&rescale_at) == key) {
#for c VALUE_FRAGMENTS
      subgroupMatrixStore<row_major>(&memory, subgroup_results, acc${c}, u32(RESULT_PITCH));
      workgroupBarrier();
      for (var i = row * RESULT_PITCH + part; i < row * RESULT_PITCH + ACCUMULATOR_CHUNKS; i += ROW_LANES) {
        memory[i] = bitcast<vec4u>(bitcast<vec4f>(memory[i]) * rescale);
      }
      workgroupBarrier();
      acc${c} = subgroupMatrixLoad<Accumulator, row_major>(&memory, subgroup_results, u32(RESULT_PITCH));
      workgroupBarrier();
#end
    }

#for j KEY_FRAGMENTS
    // A lane's weights start where its scores did.
    let weights${j} = subgroupMatrixLoad<Left, row_major>(&memory, u32(subgroup_scores +
        ${j} * FRAGMENT / LANE_KEYS * LANE_KEYS / 4 + ${j} * FRAGMENT % LANE_KEYS / CHUNK), u32(SCORE_PITCH));
  #for c VALUE_FRAGMENTS
    acc${c} = subgroupMatrixMultiplyAccumulate(weights${j}, subgroupMatrixLoad<Right, row_major>(
        &memory, u32(V_START + ${j} * FRAGMENT * (V_LINE + 1) + ${c} * OPERAND_CHUNKS), u32(V_LINE + 1)), acc${c});
  #end
#end
#for i K_LOADS
    put_keys(thread + ${i} * THREADS, next_keys${i});
#end
    workgroupBarrier();
  }

  for (var distance = u32(FRAGMENT); distance < u32(SUBGROUP_SIZE); distance *= 2u) {
    row_sum += subgroupShuffleXor(row_sum, distance);
  }
  let factor = finish_softmax(work, row, row_max, row_sum, part == 0);
  for (var c = 0; c < VALUE_FRAGMENTS; c++) {
#for c VALUE_FRAGMENTS
    if (c == ${c}) { subgroupMatrixStore<row_major>(&memory, subgroup_results, acc${c}, u32(RESULT_PITCH)); }
#end
    workgroupBarrier();
    for (var i = part; i < ACCUMULATOR_CHUNKS; i += ROW_LANES) {
      write_result(work, row, c * FRAGMENT + i * 4, bitcast<vec4f>(memory[row * RESULT_PITCH + i]), factor);
    }
    workgroupBarrier();
  }
}
