// A RowNormProblem. The row is read once for each pass, and all but the first find it in the cache.

fn input(member: Member, column: i32) -> vec4f {
  let i = member.row;
  let values = x_load4(x_row(i.x, i.y, i.z, column, p.columns));
  if (!residual_present) { return values; }
  return sum_rounded(values + residual_load4(residual_row(i.x, i.y, i.z, column, p.columns)));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
  let thread = i32(local);
  let member = member_of(id, thread);
  var mean = 0.0;
#if CENTRED
  // Summing the distances from the first value keeps the mean accurate where it is far from 0.
  var first = 0.0;
  if (member.columns > 0) { first = input(member, 0).x; }
  var distances = vec4f();
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    distances += select(vec4f(), input(member, column) - first, first_of_four(p.columns - column));
  }
  mean = opaque(first + over_team(thread, sum_of(distances), false) / f32(p.columns));
#end
  var squares = vec4f();
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    let centred = select(vec4f(), input(member, column) - mean, first_of_four(p.columns - column));
    squares = fma(centred, centred, squares);
  }
  let variance = over_team(thread, sum_of(squares), false) / f32(p.columns) + p.epsilon;
  let factor = select(1.0, inverseSqrt(select(variance, p.least_variance, variance < p.least_variance)), p.normalises != 0);

  let i = member.row;
  for (var column = member.lane * 4; column < member.columns; column += p.team * 4) {
    let values = input(member, column);
    var result = (values - mean) * factor;
    var weight = vec4f(1.0);
    if (weight_present) { weight = weight_load4(weight_row(i.x, i.y, i.z, column, p.columns)); }
    result *= select(weight + p.weight_offset, weight, p.weight_offset == 0.0);
    if (bias_present) { result += bias_load4(bias_row(i.x, i.y, i.z, column, p.columns)); }
    if (sum_present) { sum_store4(sum_row(i.x, i.y, i.z, column, p.columns), values); }
    out_store4(out_row(i.x, i.y, i.z, column, p.columns), activated(result));
  }
}
