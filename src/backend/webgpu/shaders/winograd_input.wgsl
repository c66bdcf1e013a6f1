// The input transform B^T d B of F(2x2, 3x3). It is divided by 4, so that float16 cannot overflow.

fn pixel(item: Item, dy: i32, dx: i32) -> vec4f {
  let y = item.y + dy - p.padding_h;
  let x = item.x + dx - p.padding_w;
  let inside = u32(y) < u32(p.height) && u32(x) < u32(p.width);
  return 0.25 * x_load4(x_row(item.image, y / p.upsample, x / p.upsample, item.channel, select(0, p.channels, inside)));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (item_index(id, thread) >= p.items) { return; }
  let item = item_of(item_index(id, thread));
#for x 4
  #for y 4
  let d${y}${x} = pixel(item, ${y}, ${x});
  #end
  let t0${x} = d0${x} - d2${x};
  let t1${x} = d1${x} + d2${x};
  let t2${x} = d2${x} - d1${x};
  let t3${x} = d1${x} - d3${x};
#end
#for y 4
  out_store4(out_row(${y}, 0, item.tile, item.channel, p.channels), t${y}0 - t${y}2);
  out_store4(out_row(${y}, 1, item.tile, item.channel, p.channels), t${y}1 + t${y}2);
  out_store4(out_row(${y}, 2, item.tile, item.channel, p.channels), t${y}2 - t${y}1);
  out_store4(out_row(${y}, 3, item.tile, item.channel, p.channels), t${y}1 - t${y}3);
#end
}
