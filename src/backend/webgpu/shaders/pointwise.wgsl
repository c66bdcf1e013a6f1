// `p.operation` is a PointwiseFunction. The activations come as kActivate.

fn hyperbolic_tangent(x: vec4f) -> vec4f {
  // Some GPUs' tanh overflows on large values, and loses small ones to cancellation.
  let series = x - x * x * x * (1.0 / 3.0 - x * x * (2.0 / 15.0));
  return select(tanh(at_least(at_most(x, 10.0), -10.0)), series, abs(x) < vec4f(0.06));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let i = place_of(item);
  let x = a_load4(a_row(i.x, i.y, i.z, i.w, p.columns));
  var y = vec4f(p.scalar);
  if (b_present) { y = b_load4(b_row(i.x, i.y, i.z, i.w, p.columns)); }
  var value = x;
  switch (p.operation) {
    case 1: { value = x + y; }
    case 2: { value = x - y; }
    case 3: { value = x * y; }
    case 4: { value = x / y; }
    case 5: { value = select(times_sigmoid(vec4f(1.0), -LOG2_E * x), x, is_nan(x)); }
    case 6: { value = hyperbolic_tangent(x); }
    case 7: { value = activated(x); }
    default: {}
  }
  out_store4(out_row(i.x, i.y, i.z, i.w, p.columns), value);
}
