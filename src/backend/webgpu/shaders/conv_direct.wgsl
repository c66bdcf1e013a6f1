// For groups with too few filters to fill a GEMM's tile, as in a depthwise convolution. A thread computes four
// output channels of one pixel.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let filters = p.groups * p.n;
  let row = item / ceil_div(filters, 4);
  let first = item % ceil_div(filters, 4) * 4;
#for i 4
  let a_origin${i} = a_origin((first + ${i}) / p.n, row);
  let b_origin${i} = b_origin((first + ${i}) / p.n, 0, (first + ${i}) % p.n);
#end
  var acc = vec4f();
  for (var k = 0; k < p.k; k += 4) {
    let place = k_place(k);
#for i 4
    if (first + ${i} < filters) {
      acc[${i}] += dot(a_load4(a_elements(a_origin${i}, place)), b_load4(b_elements(b_origin${i}, place)));
    }
#end
  }
  write_channels(row, first, filters, acc);
}
