// A convolution as an implicit GEMM. The batch is the group, a row is an output pixel, and K runs over the
// filter's positions and then over the channels, which are padded to whole vectors. `a` is x, and `b` the weight.

// (image, y, x) of an output pixel.
fn pixel_of(row: i32) -> vec3i {
  let line = row / p.out_width;
  return vec3i(line / p.out_height, line % p.out_height, row % p.out_width);
}

// The index of the image's first channel of the group, and the (y, x) at which the window starts. A row past the
// end gets a window below the image.
fn a_origin(group: i32, row: i32) -> vec3i {
  let pixel = pixel_of(row);
  return vec3i(a_at(pixel.x, 0, 0, group * p.channels),
               select(p.height, pixel.y * p.stride_h - p.padding_h, row < p.m), pixel.z * p.stride_w - p.padding_w);
}

// The index of the filter's first value, and how many filters the group has from it on.
fn b_origin(group: i32, up: i32, column: i32) -> vec3i { return vec3i(b_at(group * p.n + column, 0, 0, 0), p.n - column, 0); }

// (y, x, channel) in the filter. Past the end of K, the channel is past the last one.
fn k_place(k: i32) -> vec3i {
  let position = u32(k) / u32(p.padded_channels);
  let y = i32(position / u32(p.filter_width));
  return vec3i(y, i32(position) - y * p.filter_width, select(p.channels, k - i32(position) * p.padded_channels, k < p.k));
}

fn a_elements(origin: vec3i, place: vec3i) -> Elements {
  let y = u32(origin.y + place.x * p.dilation_h);
  let x = u32(origin.z + place.y * p.dilation_w);
  let index = origin.x + i32(y / UPSAMPLE) * p.a_stride1 + i32(x / UPSAMPLE) * p.a_stride2 + place.z * p.a_stride3;
  return Elements(index, p.a_stride3, select(0, p.channels - place.z, (y < u32(p.height)) & (x < u32(p.width))));
}

fn b_elements(origin: vec3i, place: vec3i) -> Elements {
  return Elements(origin.x + place.x * p.b_stride1 + place.y * p.b_stride2 + place.z * p.b_stride3, p.b_stride3,
                  select(0, p.channels - place.z, origin.y > 0));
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
