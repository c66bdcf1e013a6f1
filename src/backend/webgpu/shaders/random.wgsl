// A RandomProblem. A thread takes four elements of the stream, from a multiple of 4.

fn times64(index: i32, stride: vec2u) -> vec2u {
  return multiply_wide(u32(index), stride.x) + vec2u(0u, u32(index) * stride.y);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let key = current_key();
  var start = current_start();
  // The result may be the key itself, and is then written by one workgroup.
  if (key_present) { storageBarrier(); }
  var item = item_index(id, thread);
  if (item >= p.items) { return; }
  var row = vec2i();
  if (p.items > p.row_items) {
    row = vec2i(item / p.row_items / p.inner, item / p.row_items % p.inner);
    item %= p.row_items;
    start = add64(start, add64(times64(row.x, vec2u(p.outer_low, p.outer_high)),
                               times64(row.y, vec2u(p.inner_low, p.inner_high))));
  }
  let column = item * 4 - i32(start.x % 4u);
  let random = bits_from(key, add64(vec2u(start.x & ~3u, start.y), vec2u(u32(item) * 4u, 0u)));
  var bits = random.second;
  if (BERNOULLI != 0) {
    bits = vec4u(unit_uniform(bits) < vec4f(p.low));
  } else if (REAL != 0) {
    bits = out_encode4(reals_from(bits));
  }
#if ALIGNED
  out_put4(out_row(row.x, row.y, 0, column, p.length), bits, random.first);
#else
  for (var i = max(-column, 0); i < min(p.length - column, 4); i++) {
    out_put(out_at(row.x, row.y, 0, column + i), bits[i], random.first[i]);
  }
#end
}
