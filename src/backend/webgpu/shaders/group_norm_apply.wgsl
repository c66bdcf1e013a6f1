// The last step of a group norm. With CHANNELS_LAST the rows of x and out are pixels and their columns channels,
// and otherwise the other way round.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let i = place_of(item);
#if CHANNELS_LAST
  let channels = min(i.w + vec4i(0, 1, 2, 3), vec4i(p.columns - 1));
#else
  let channels = vec4i(i.z);
#end
  var values = x_load4(x_row(i.x, 0, i.z, i.w, p.columns));
#for j 4
  let index${j} = statistics_at(i.x, 0, (p.first_channel + channels[${j}]) / p.group_channels, 0);
  values[${j}] = (values[${j}] - statistics_load(index${j})) * statistics_load(index${j} + 1);
  if (weight_present) { values[${j}] *= weight_load(weight_at(0, 0, 0, channels[${j}])); }
  if (bias_present) { values[${j}] += bias_load(bias_at(0, 0, 0, channels[${j}])); }
#end
  out_store4(out_row(i.x, 0, i.z, i.w, p.columns), activated(values));
}
