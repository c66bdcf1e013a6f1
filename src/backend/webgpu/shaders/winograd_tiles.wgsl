// Each item of Winograd's input and output transforms is four channels of a tile, which has 2 x 2 results.
struct Item {
  tile: i32,
  image: i32,
  y: i32,
  x: i32,
  channel: i32,
}

fn item_of(index: i32) -> Item {
  let tile = index / ceil_div(p.channels, 4);
  let tiles_w = ceil_div(p.out_width, 2);
  let tiles_h = ceil_div(p.out_height, 2);
  let line = tile / tiles_w;
  return Item(tile, line / tiles_h, line % tiles_h * 2, tile % tiles_w * 2, index % ceil_div(p.channels, 4) * 4);
}
