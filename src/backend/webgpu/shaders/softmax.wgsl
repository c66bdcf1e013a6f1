// A softmax over each row. The row is read once for each pass, and all but the first find it in the cache.

fn scores(member: Member, column: i32) -> vec4f {
  let values = x_load4(x_row(member.row.x, member.row.y, member.row.z, column, p.columns));
  return select(vec4f(negative_infinity()), values, first_of_four(p.columns - column));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let member = member_of(id, thread);
  var highest = vec4f(negative_infinity());
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    highest = max(highest, scores(member, column));
  }
  let row_max = over_team(thread, max_of(highest), true);
  var sums = vec4f();
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    sums += exp2((scores(member, column) - row_max) * LOG2_E);
  }
  let factor = 1.0 / over_team(thread, sum_of(sums), false);
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    out_store4(out_row(member.row.x, member.row.y, member.row.z, column, p.columns),
               exp2((scores(member, column) - row_max) * LOG2_E) * factor);
  }
}
