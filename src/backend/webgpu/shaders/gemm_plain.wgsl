// A GEMM in fp32 arithmetic. 16 x 16 threads each hold BLOCKS_M x BLOCKS_N blocks of 4 x 4 accumulators. Half
// of the threads load a, and half load b: each one 4 x 4 block of the next stage, while this one is multiplied.

// In workgroup memory both operands have their rows contiguous, four to an element. There are two stages.
const A_PITCH = TILE_M / 4;
const B_PITCH = TILE_N / 4;
var<workgroup> a_stages: array<vec4f, 2 * TILE_K * A_PITCH>;
var<workgroup> b_stages: array<vec4f, 2 * TILE_K * B_PITCH>;

// There is no room for padding, so a swizzle keeps the stores of one block's transpose in different banks.
fn swizzled(element: i32, k: i32) -> i32 { return element ^ ((k / 4 * 2) & 7); }

// The first (row, k) of a loader's block. Neighbouring threads take neighbours in memory.
fn block_of(loader: i32, rows: i32, k_major: bool) -> vec2i {
  return 4 * select(vec2i(loader % (rows / 4), loader / (rows / 4)),
                    vec2i(loader / (TILE_K / 4), loader % (TILE_K / 4)), k_major);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  if (workgroup_index(id) >= p.workgroups) { return; }
  let tile = tile_of(workgroup_index(id));
  let thread = i32(local % 256u);
  let loads_a = thread < TILE_M * TILE_K / 16;
  let loads_b = thread >= 128 && thread < 128 + TILE_N * TILE_K / 16;
  let block = select(block_of(thread % 128, TILE_N, B_K_MAJOR != 0), block_of(thread, TILE_M, A_K_MAJOR != 0), loads_a);
#for i 4
  let origin${i} = select(b_tile_origin(tile, block.x + ${i} * B_K_MAJOR),
                          a_origin(tile.batch, tile.row + block.x + ${i} * A_K_MAJOR), loads_a);
  var raw${i} = vec4u();
  #for m BLOCKS_M
    #for n BLOCKS_N
  var acc${m}_${n}_${i} = vec4f();
    #end
  #end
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
    let own_k = select(p.k, k + block.y, k < tile.k_end);
    if (loads_a) {
  #for i 4
      raw${i} = a_raw4(a_elements(origin${i}, k_place(own_k + ${i} * (1 - A_K_MAJOR))));
  #end
    } else if (loads_b) {
  #for i 4
      raw${i} = b_raw4(b_elements(origin${i}, k_place(own_k + ${i} * (1 - B_K_MAJOR))));
  #end
    }
  #if looping
    for (var step = 0; step < TILE_K; step += UNROLL) {
    #for s UNROLL
      {
        let line = stage + step + ${s};
      #for n BLOCKS_N
        let b${n} = b_stages[line * B_PITCH + ${n} * 16 + swizzled(thread % 16, step + ${s})];
      #end
      #for m BLOCKS_M
        let a${m} = a_stages[line * A_PITCH + ${m} * 16 + swizzled(thread / 16, step + ${s})];
        #for n BLOCKS_N
          #for i 4
        acc${m}_${n}_${i} = fma(vec4f(a${m}[${i}]), b${n}, acc${m}_${n}_${i});
          #end
        #end
      #end
      }
    #end
    }
    stage = TILE_K - stage;
  #end
    let element = swizzled(block.x / 4, block.y);
    if (loads_a) {
      var values = mat4x4f(a_decode4(raw0), a_decode4(raw1), a_decode4(raw2), a_decode4(raw3));
      if (A_K_MAJOR != 0) { values = transpose(values); }
  #for i 4
      a_stages[(stage + block.y + ${i}) * A_PITCH + element] = values[${i}];
  #end
    } else if (loads_b) {
      var values = mat4x4f(b_decode4(raw0), b_decode4(raw1), b_decode4(raw2), b_decode4(raw3));
      if (B_K_MAJOR != 0) { values = transpose(values); }
  #for i 4
      b_stages[(stage + block.y + ${i}) * B_PITCH + element] = values[${i}];
  #end
    }
    workgroupBarrier();
  }
#end

  // A loop keeps the epilogue's code to one copy.
  for (var row = 0; row < BLOCKS_M * 4; row++) {
    var values: array<vec4f, BLOCKS_N>;
#for m BLOCKS_M
  #for i 4
    if (row == ${m} * 4 + ${i}) {
    #for n BLOCKS_N
      values[${n}] = acc${m}_${n}_${i};
    #end
    }
  #end
#end
    for (var n = 0; n < RESULT_COLUMNS / 64; n++) {
      finish(tile, row / 4 * 64 + thread / 16 * 4 + row % 4, n * 64 + thread % 16 * 4,
             select(values[0], values[BLOCKS_N - 1], n > 0), values[BLOCKS_N - 1]);
    }
  }
}
