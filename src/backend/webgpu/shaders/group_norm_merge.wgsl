// The second step of a group norm: a team merges the moments of a group. Its rows are (image, 0, group), and its
// columns count the slices of the group's channels.

fn moments_of(member: Member, column: i32) -> vec4f {
  let channel = member.row.z * p.group_channels + column % p.group_channels;
  return moments_load4(Elements(moments_at(member.row.x, column / p.group_channels, channel, 0), 1, 4));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let member = member_of(id, thread);
  var first = 0.0;
  if (member.columns > 0) { first = moments_of(member, 0).z; }
  var distances = 0.0;
  for (var column = member.lane; column < member.columns; column += p.team) {
    let each = moments_of(member, column);
    distances += each.x * (opaque(each.z - first) + each.y);
  }
  let mean = opaque(first + over_team(thread, distances, false) / p.count);
  var squares = 0.0;
  var error = 0.0;
  for (var column = member.lane; column < member.columns; column += p.team) {
    let each = moments_of(member, column);
    let distance = opaque(each.z - mean) + each.y;
    squares += each.w + each.x * distance * distance;
    error += each.x * distance;
  }
  // If the first value was far from the rest, the mean lost bits, which the second pass has measured.
  let correction = over_team(thread, error, false) / p.count;
  let variance = over_team(thread, squares, false) / p.count;
  if (member.columns > 0 && member.lane == 0) {
    let index = statistics_at(member.row.x, 0, member.row.z, 0);
    statistics_store(index, mean + correction);
    statistics_store(index + 1, inverseSqrt(variance + p.epsilon));
  }
}
