// A RandomSumProblem, in the fixed point of problem/random/fixed_sum.h. Each workgroup adds its normals to its
// partial sum. A last dispatch, of one workgroup with `p.finishes`, adds up those.

var<workgroup> totals: array<vec2u, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let key = current_key();
  let start = current_start();
  let skipped = i32(start.x % 4u);
  var total = vec2u();
  for (var item = item_index(id, thread); item * 4 < p.length + skipped && p.finishes == 0; item += p.workgroups * 256) {
    let bits = bits_from(key, add64(vec2u(start.x & ~3u, start.y), vec2u(u32(item) * 4u, 0u))).second;
    let columns = item * 4 - skipped + vec4i(0, 1, 2, 3);
    let wanted = (columns >= vec4i()) & (columns < vec4i(p.length));
    // Four terms fit in 32 bits, since no normal reaches 8.
    let four = dot(select(vec4i(), vec4i(out_rounded(reals_from(bits)) * 0x1p26), wanted), vec4i(1));
    total = add64(total, vec2u(u32(four), u32(four >> 31u)));
  }
  for (var i = i32(thread); i < p.partials && p.finishes != 0; i += 256) {
    total = add64(total, vec2u(partial_bits(partial_at(0, 0, 0, i)), partial_high_bits(partial_at(0, 0, 0, i))));
  }
  for (var distance = 128u; distance > 0u; distance /= 2u) {
    totals[thread] = total;
    workgroupBarrier();
    if (thread < distance) { total = add64(total, totals[thread + distance]); }
    workgroupBarrier();
  }
  if (thread != 0u) { return; }
  if (p.finishes == 0) {
    let index = partial_at(0, 0, 0, workgroup_index(id));
    if (p.continues != 0) { total = add64(total, vec2u(partial_bits(index), partial_high_bits(index))); }
    partial_put(index, total.x, total.y);
    return;
  }
  // The magnitude is shifted into 32 bits, with a sticky last bit, so that it is rounded only once.
  let negative = i32(total.y) < 0;
  let magnitude = select(total, add64(~total, vec2u(1u, 0u)), negative);
  let shift = 32u - countLeadingZeros(magnitude.y);
  var word = magnitude.x;
  if (shift > 0u) { word = shifted_down(magnitude, shift).x | u32((magnitude.x << (32u - shift)) != 0u); }
  out_store(out_at(0, 0, 0, 0), ldexp(select(f32(word), -f32(word), negative), i32(shift) - 26));
}
