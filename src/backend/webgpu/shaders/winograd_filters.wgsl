// The filter transform G g G^T of Winograd's F(2x2, 3x3), for four channels of one filter.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let index = item / ceil_div(p.channels, 4);
  let channel = item % ceil_div(p.channels, 4) * 4;
#for x 3
  #for y 3
  let g${y}${x} = weight_load4(weight_row(index, ${y}, ${x}, channel, p.channels));
  #end
  let t0${x} = g0${x};
  let t1${x} = 0.5 * (g0${x} + g1${x} + g2${x});
  let t2${x} = 0.5 * (g0${x} - g1${x} + g2${x});
  let t3${x} = g2${x};
#end
#for y 4
  out_store4(out_row(${y}, 0, index, channel, p.channels), t${y}0);
  out_store4(out_row(${y}, 1, index, channel, p.channels), 0.5 * (t${y}0 + t${y}1 + t${y}2));
  out_store4(out_row(${y}, 2, index, channel, p.channels), 0.5 * (t${y}0 - t${y}1 + t${y}2));
  out_store4(out_row(${y}, 3, index, channel, p.channels), t${y}2);
#end
}
