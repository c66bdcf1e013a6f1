// For kernels in which a team of `p.team` threads, a power of two, shares a row of a 4-D array.

struct Member {
  row: vec3i,
  lane: i32,
  columns: i32,  // 0 for a team that has no row, which must still come to every barrier.
}

fn member_of(id: vec3u, thread: i32) -> Member {
  let row = workgroup_index(id) * (256 / p.team) + thread / p.team;
  let matrix = row / p.rows;
  return Member(vec3i(matrix / p.inner, matrix % p.inner, row % p.rows), thread % p.team,
                select(0, p.columns, row < p.all_rows));
}

var<workgroup> partials: array<f32, 256>;

// Gives every member of the team the sum of their values, or the maximum.
fn over_team(thread: i32, value: f32, takes_max: bool) -> f32 {
  partials[thread] = value;
  workgroupBarrier();
  for (var distance = p.team / 2; distance > 0; distance /= 2) {
    if (thread % p.team < distance) {
      let other = partials[thread + distance];
      partials[thread] = select(partials[thread] + other, max(partials[thread], other), takes_max);
    }
    workgroupBarrier();
  }
  let result = partials[thread - thread % p.team];
  workgroupBarrier();
  return result;
}
