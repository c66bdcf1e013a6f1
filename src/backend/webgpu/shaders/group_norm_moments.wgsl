// The first step of a group norm: each thread's moments of a slice of the pixels, by Welford's method. The axes of
// x are (image, 0, pixel, channel), and those of `moments` (image, slice, channel, field).
//
// The fields are the count, the mean's distance from the slice's first value, that value, and the sum of squared
// distances from the mean. Keeping the first value apart keeps the mean accurate where it is far from 0.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
#if CHANNELS_LAST
  // The four components are channels.
  let per_slice = ceil_div(p.channels, 4);
  let image = item / per_slice / p.slices;
  let slice = item / per_slice % p.slices;
  let channel = item % per_slice * 4;
#else
  // The four components are pixels, and count as four slices.
  let image = item / (p.slices / 4) / p.channels;
  let channel = item / (p.slices / 4) % p.channels;
  let slice = item % (p.slices / 4) * 4;
#end
  var count = vec4f();
  var first = vec4f();
  var mean = vec4f();
  var squares = vec4f();
  for (var pixel = slice; pixel < p.pixels; pixel += p.slices) {
#if CHANNELS_LAST
    let at = x_row(image, 0, pixel, channel, p.channels);
#else
    let at = Elements(x_at(image, 0, pixel, channel), p.x_stride2, p.pixels - pixel);
#end
    let exists = first_of_four(at.count);
    let values = x_load4(at);
    if (pixel == slice) { first = values; }
    count += vec4f(exists);
    let distance = select(vec4f(), (values - first) - mean, exists);
    let change = distance / max(count, vec4f(1.0));
    mean += change;
    squares = fma(distance, distance - change, squares);
  }
  for (var i = 0; i < select(4, min(p.channels - channel, 4), CHANNELS_LAST != 0); i++) {
    let index = moments_at(image, slice + i * (1 - CHANNELS_LAST), channel + i * CHANNELS_LAST, 0);
    moments_store4(Elements(index, 1, 4), vec4f(count[i], mean[i], first[i], squares[i]));
  }
}
