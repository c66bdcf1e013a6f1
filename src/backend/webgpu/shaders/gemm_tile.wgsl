// What the two GEMM kernels share: a workgroup's tile, and where its results go.

struct Tile {
  batch: i32,
  split: i32,
  row: i32,
  column: i32,
  k_begin: i32,
  k_end: i32,
}

// A gated tile has as many columns of the up projection as of the gate, so half as many results.
const RESULT_COLUMNS = TILE_N / (1 + GATED);

// Tiles go down bands of eight, so that the workgroups that run together share their operands in the cache.
fn tile_of(workgroup: i32) -> Tile {
  let tiles_m = ceil_div(p.m, TILE_M);
  let tiles_n = ceil_div(p.n, RESULT_COLUMNS);
  let matrix = workgroup / (tiles_m * tiles_n);
  let index = workgroup % (tiles_m * tiles_n);
  let band = index / (8 * tiles_n) * 8;
  let in_band = index % (8 * tiles_n);
  let height = min(8, tiles_m - band);
  let split = matrix % p.splits;
  return Tile(matrix / p.splits, split, (band + in_band % height) * TILE_M, in_band / height * RESULT_COLUMNS,
              split * p.split_k, min(p.k, (split + 1) * p.split_k));
}

// A gated tile's columns alternate between GATE_RUN of the gate and GATE_RUN of the up projection.
fn b_tile_origin(tile: Tile, column: i32) -> vec3i {
#if GATED
  let run = column / GATE_RUN;
  return b_origin(tile.batch, run % 2, tile.column + run / 2 * GATE_RUN + column % GATE_RUN);
#else
  return b_origin(tile.batch, 0, tile.column + column);
#end
}

// With split-K, a later kernel adds up the partial results and applies the epilogue.
fn finish(tile: Tile, tile_row: i32, tile_column: i32, acc: vec4f, up_acc: vec4f) {
  let row = tile.row + tile_row;
  let column = tile.column + tile_column;
  if (row >= p.m || column >= p.n) { return; }
  if (partial_present) {
    partial_store4(Elements(partial_at(tile.split, tile.batch, row, column), 1, 4), acc);
  } else {
    write_result(tile.batch, row, column, acc, up_acc);
  }
}
