// Copies elements of any dtype, bit for bit.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let i = place_of(item);
  let source = x_row(i.x, i.y, i.z, i.w, p.columns);
  let raw = x_raw4(source);
  var high = vec4u();
  if (x_bytes == 8) {
    for (var j = 0; j < min(source.count, 4); j++) { high[j] = x_high_bits(source.index + j * source.step); }
  }
  out_put4(out_row(i.x, i.y, i.z, i.w, p.columns), select(raw, unpack_halves(raw.xy), x_bytes == 2), high);
}
