// The output transform A^T m A of F(2x2, 3x3), times the 4 by which the input was divided, and the epilogue.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (item_index(id, thread) >= p.items) { return; }
  let item = item_of(item_index(id, thread));
#for x 4
  #for y 4
  let m${y}${x} = points_load4(points_row(${y}, ${x}, item.tile, item.channel, p.channels));
  #end
  let t0${x} = m0${x} + m1${x} + m2${x};
  let t1${x} = m1${x} - m2${x} - m3${x};
#end
  var results = array(t00 + t01 + t02, t01 - t02 - t03, t10 + t11 + t12, t11 - t12 - t13);
  let bias_at = bias_row(item.image, 0, 0, item.channel, p.channels);
  for (var i = 0; i < 4; i++) {
    let y = item.y + i / 2;
    let x = item.x + i % 2;
    if (y >= p.out_height || x >= p.out_width) { continue; }
    let residual_at = residual_row(item.image, y, x, item.channel, p.channels);
    out_store4(out_row(item.image, y, x, item.channel, p.channels),
               epilogue(4.0 * results[i], vec4f(), bias_at, bias_at, residual_at));
  }
}
