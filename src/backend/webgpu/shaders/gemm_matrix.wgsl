// A GEMM on subgroup matrices. SUBGROUPS_M x SUBGROUPS_N subgroups each hold FRAGMENTS_M x FRAGMENTS_N
// accumulators. The next stage is loaded into registers while this one is multiplied.

const THREADS = SUBGROUPS_M * SUBGROUPS_N * SUBGROUP_SIZE;

// An operand keeps its layout in workgroup memory. A line is a row if it is K-major, and otherwise one value of
// K. Lines are padded by a chunk, which avoids bank conflicts.
const A_LINE = select(TILE_M, TILE_K, A_K_MAJOR != 0) / CHUNK;
const B_LINE = select(TILE_N, TILE_K, B_K_MAJOR != 0) / CHUNK;
const A_PITCH = A_LINE + 1;
const B_PITCH = B_LINE + 1;
const B_START = TILE_M * TILE_K / CHUNK / A_LINE * A_PITCH;
const STAGE = B_START + TILE_N * TILE_K / CHUNK / B_LINE * B_PITCH;

// A fragment's elements cannot be read, so the epilogue goes through the same memory, a row of fragments at a time.
const RESULT_LINE = FRAGMENTS_N * ACCUMULATOR_CHUNKS;
const RESULT_PITCH = RESULT_LINE + select(0, 1, SUBGROUPS_M * SUBGROUPS_N * FRAGMENT * (RESULT_LINE + 1) <= 2048);
const STAGES = select(1, 2, 2 * STAGE <= 2048);
var<workgroup> memory: array<vec4u, max(STAGES * STAGE, SUBGROUPS_M * SUBGROUPS_N * FRAGMENT * RESULT_PITCH)>;

// The (row, k) of a thread's nth chunk of an operand. A line's length divides the number of threads, so a thread's
// chunks differ only in their lines.
fn chunk_place(thread: i32, n: i32, line: i32, k_major: bool) -> vec2i {
  let place = vec2i(thread / line + n * (THREADS / line), thread % line * CHUNK);
  return select(place.yx, place, k_major);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) subgroup_index: u32,
        @builtin(subgroup_invocation_id) lane: u32) {
  if (workgroup_index(id) >= p.workgroups) { return; }
  let tile = tile_of(workgroup_index(id));
  let subgroup = i32(subgroup_index % (SUBGROUPS_M * SUBGROUPS_N));
  let thread = subgroup * SUBGROUP_SIZE + i32(lane % SUBGROUP_SIZE);
  let own_row = subgroup / SUBGROUPS_N * FRAGMENTS_M * FRAGMENT;
  let own_column = subgroup % SUBGROUPS_N * FRAGMENTS_N * FRAGMENT;
#for m FRAGMENTS_M
  #for n FRAGMENTS_N
  var acc${m}_${n} = Accumulator();
  #end
#end

#for i A_LOADS
  let a_place${i} = chunk_place(thread, ${i}, A_LINE, A_K_MAJOR != 0);
  let a_origin${i} = a_origin(tile.batch, tile.row + a_place${i}.x);
#end
#for i B_LOADS
  let b_place${i} = chunk_place(thread, ${i}, B_LINE, B_K_MAJOR != 0);
  let b_origin${i} = b_tile_origin(tile, b_place${i}.x);
#end

  // The first pass only loads a stage. The second is the main loop, which loads nothing past the end of its K.
  var stage = 0;
#for looping 2
#if looping
  for (var k = tile.k_begin + TILE_K; k < tile.k_end + TILE_K; k += TILE_K) {
#else
  {
    let k = tile.k_begin;
#end
    let next_k = select(p.k, k, k < tile.k_end);
#for i A_LOADS
    let a_next${i} = a_chunk(a_elements(a_origin${i}, k_place(next_k + a_place${i}.y)));
#end
#for i B_LOADS
    let b_next${i} = b_chunk(b_elements(b_origin${i}, k_place(next_k + b_place${i}.y)));
#end
#if looping
#for s K_STEPS
    {
  #for n FRAGMENTS_N
      let column${n} = own_column + ${n} * FRAGMENT;
    #if B_K_MAJOR
      let b${n} = subgroupMatrixLoad<Right, col_major>(
          &memory, u32(stage + B_START + column${n} * B_PITCH + ${s} * OPERAND_CHUNKS), u32(B_PITCH));
    #else
      let b${n} = subgroupMatrixLoad<Right, row_major>(
          &memory, u32(stage + B_START + ${s} * FRAGMENT * B_PITCH + column${n} / CHUNK), u32(B_PITCH));
    #end
  #end
  #for m FRAGMENTS_M
      let row${m} = own_row + ${m} * FRAGMENT;
    #if A_K_MAJOR
      let a${m} = subgroupMatrixLoad<Left, row_major>(
          &memory, u32(stage + row${m} * A_PITCH + ${s} * OPERAND_CHUNKS), u32(A_PITCH));
    #else
      let a${m} = subgroupMatrixLoad<Left, col_major>(
          &memory, u32(stage + ${s} * FRAGMENT * A_PITCH + row${m} / CHUNK), u32(A_PITCH));
    #end
    #for n FRAGMENTS_N
      acc${m}_${n} = subgroupMatrixMultiplyAccumulate(a${m}, b${n}, acc${m}_${n});
    #end
  #end
    }
#end
    if (STAGES == 2) { stage = STAGE - stage; } else { workgroupBarrier(); }
#end
#for i A_LOADS
    memory[stage + thread + thread / A_LINE + ${i} * (THREADS / A_LINE) * A_PITCH] = a_next${i};
#end
#for i B_LOADS
    memory[stage + B_START + thread + thread / B_LINE + ${i} * (THREADS / B_LINE) * B_PITCH] = b_next${i};
#end
    workgroupBarrier();
  }
#end

  const RESULTS = RESULT_LINE / (1 + GATED);
  let own = subgroup * FRAGMENT * RESULT_PITCH;
  for (var m = 0; m < FRAGMENTS_M; m++) {
#for m FRAGMENTS_M
    if (m == ${m}) {
  #for n FRAGMENTS_N
      subgroupMatrixStore<row_major>(&memory, u32(own + ${n} * ACCUMULATOR_CHUNKS), acc${m}_${n}, u32(RESULT_PITCH));
  #end
    }
#end
    workgroupBarrier();
    for (var i = i32(lane); i < FRAGMENT * RESULTS; i += SUBGROUP_SIZE) {
      let at = own + i / RESULTS * RESULT_PITCH + i % RESULTS;
      finish(tile, own_row + m * FRAGMENT + i / RESULTS, own_column / (1 + GATED) + i % RESULTS * 4,
             bitcast<vec4f>(memory[at]), bitcast<vec4f>(memory[at + GATED * RESULTS]));
    }
    workgroupBarrier();
  }
}
