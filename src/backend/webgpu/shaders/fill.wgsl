@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let i = place_of(item);
  out_put4(out_row(i.x, i.y, i.z, i.w, p.columns), vec4u(p.bits), vec4u());
}
