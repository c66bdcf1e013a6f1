// A convolution as an implicit GEMM. The batch is the group, a row is an output pixel, and K runs over the
// filter's positions and then over the channels, which are padded to whole vectors. `a` is x, and `b` the weight.

// (image, y, x) of an output pixel.
fn pixel_of(row: i32) -> vec3i {
  let line = row / p.out_width;
  return vec3i(line / p.out_height, line % p.out_height, row % p.out_width);
}

// (y, x, channel) in the filter.
fn filter_place(k: i32) -> vec3i {
  let position = k / p.padded_channels;
  return vec3i(position / p.filter_width, position % p.filter_width, k % p.padded_channels);
}

fn a_elements(group: i32, row: i32, k: i32) -> Elements {
  let pixel = pixel_of(row);
  let place = filter_place(k);
  let y = pixel.y * p.stride_h - p.padding_h + place.x * p.dilation_h;
  let x = pixel.z * p.stride_w - p.padding_w + place.y * p.dilation_w;
  let inside = row < p.m && k < p.k && u32(y) < u32(p.height) && u32(x) < u32(p.width);
  return Elements(a_at(pixel.x, y / UPSAMPLE, x / UPSAMPLE, group * p.channels + place.z), p.a_stride3,
                  select(0, p.channels - place.z, inside));
}

fn b_elements(group: i32, up: i32, column: i32, k: i32) -> Elements {
  let place = filter_place(k);
  return Elements(b_at(group * p.n + column, place.x, place.y, place.z), p.b_stride3,
                  select(0, p.channels - place.z, column < p.n && k < p.k));
}

// Writes the results from output channel `first` up to `end`.
fn write_channels(row: i32, first: i32, end: i32, acc: vec4f) {
  let pixel = pixel_of(row);
  let bias_at = bias_row(pixel.x, 0, 0, first, end);
  let value = epilogue(acc, vec4f(), bias_at, bias_at, residual_row(pixel.x, pixel.y, pixel.z, first, end));
  out_store4(out_row(pixel.x, pixel.y, pixel.z, first, end), value);
}

fn write_result(group: i32, row: i32, column: i32, acc: vec4f, up_acc: vec4f) {
  write_channels(row, group * p.n + column, (group + 1) * p.n, acc);
}
