// A SumProblem. WGSL has no float64, so a sum is a pair of floats, the second of which holds what the first lost.
// The float64 temporaries between the levels of a long sum hold such pairs.

fn add(a: vec2f, b: vec2f) -> vec2f {
  let high = opaque(a.x + b.x);
  let from_b = opaque(high - a.x);
  let lost = opaque(a.x - opaque(high - from_b)) + opaque(b.x - from_b);
  let low = opaque(opaque(lost) + opaque(a.y + b.y));
  let total = opaque(high + low);
  if (!is_finite(high) || !is_finite(total)) { return vec2f(high, 0.0); }
  return vec2f(total, low - opaque(total - high));
}

var<workgroup> partials: array<vec2f, 256>;

// A team of `p.team` threads adds up one chunk. The axes of x are (outer, inner, lane, term).
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let result = workgroup_index(id) * (256 / p.team) + thread / p.team;
  let lane = result % p.lanes;
  let chunk = result / p.lanes % p.chunks;
  let matrix = result / p.lanes / p.chunks;
  let end = select(0, min((chunk + 1) * p.chunk_length, p.length), result < p.results);
  var total = vec2f();
  for (var term = chunk * p.chunk_length + thread % p.team; term < end; term += p.team) {
    let index = x_at(matrix / p.inner, matrix % p.inner, lane, term);
    total = add(total, vec2f(x_load(index), bitcast<f32>(x_high_bits(index))));
  }
  for (var distance = p.team / 2; distance > 0; distance /= 2) {
    partials[thread] = total;
    workgroupBarrier();
    if (thread % p.team < distance) { total = add(total, partials[thread + distance]); }
    workgroupBarrier();
  }
  if (result < p.results && thread % p.team == 0) {
    out_put(out_at(matrix / p.inner, matrix % p.inner, lane, chunk), out_encode4(vec4f(total.x)).x, bitcast<u32>(total.y));
  }
}
