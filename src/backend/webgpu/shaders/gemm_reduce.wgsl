// Adds up the partial results of split-K in a fixed order, and applies the epilogue.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let per_row = ceil_div(p.n, 4);
  let row = item / per_row;
  let column = item % per_row * 4;
  var acc = vec4f();
  for (var split = 0; split < p.splits; split++) {
    acc += partial_load4(Elements(partial_at(split, row / p.m, row % p.m, column), 1, 4));
  }
  write_result(row / p.m, row % p.m, column, acc, vec4f());
}
