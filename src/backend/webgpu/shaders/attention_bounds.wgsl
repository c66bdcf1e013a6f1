// A BoundsProblem for one side. Each thread takes a stretch of the entries, and a running maximum joins them.
var<workgroup> highest: array<i32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let begin = thread * ceil_div(p.count, 256);
  let end = min(begin + ceil_div(p.count, 256), p.count);
  var start = 0;
  for (var i = begin; i < end; i++) { start = max(start, given_clamped(given_at(0, 0, 0, i), p.rows)); }
  highest[thread] = start;
  workgroupBarrier();
  start = 0;
  for (var other = 0; other < thread; other++) { start = max(start, highest[other]); }
  for (var i = begin; i < end; i++) {
    start = max(start, given_clamped(given_at(0, 0, 0, i), p.rows));
    starts_put(starts_at(0, 0, 0, i + 1), u32(start), 0u);
  }
  if (thread == 0) {
    starts_put(starts_at(0, 0, 0, 0), 0u, 0u);
    starts_put(starts_at(0, 0, 0, p.count + 1), u32(p.rows), 0u);
  }
}
