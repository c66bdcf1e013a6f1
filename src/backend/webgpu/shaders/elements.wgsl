// For kernels whose items are four neighbours in a row of a 4-D array: the indices of an item's first element.
fn place_of(item: i32) -> vec4i {
  let per_row = ceil_div(p.columns, 4);
  let row = item / per_row;
  let matrix = row / p.rows;
  return vec4i(matrix / p.inner, matrix % p.inner, row % p.rows, item % per_row * 4);
}
