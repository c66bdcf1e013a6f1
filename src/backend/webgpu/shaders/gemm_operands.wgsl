// Where a GEMM's operands and results are. A gated GEMM's b and bias have the up projection at outer index 1.

// The kernels find a row's `origin` once, and a `place` along K in each stage. Together those give the neighbours
// from (row, k) on: along K if the operand is K-major, and otherwise along its rows.

// The index of the row's first element, and how many rows there are from it on.
fn a_origin(batch: i32, row: i32) -> vec3i { return vec3i(a_at(batch / p.inner, batch % p.inner, row, 0), p.m - row, 0); }

fn b_origin(batch: i32, up: i32, column: i32) -> vec3i {
  return vec3i(b_at(select(batch / p.inner, up, GATED != 0), batch % p.inner, column, 0), p.n - column, 0);
}

fn k_place(k: i32) -> vec3i { return vec3i(k, 0, 0); }

fn operand_elements(origin: vec3i, k: i32, strides: vec2i, k_major: bool) -> Elements {
  let left = vec2i(origin.y, p.k - k);
  let count = select(select(0, left.x, left.y > 0), select(0, left.y, left.x > 0), k_major);
  return Elements(origin.x + k * strides.y, select(strides.x, strides.y, k_major), count);
}

fn a_elements(origin: vec3i, place: vec3i) -> Elements {
  return operand_elements(origin, place.x, vec2i(p.a_stride2, p.a_stride3), A_K_MAJOR != 0);
}

fn b_elements(origin: vec3i, place: vec3i) -> Elements {
  return operand_elements(origin, place.x, vec2i(p.b_stride2, p.b_stride3), B_K_MAJOR != 0);
}

fn write_result(batch: i32, row: i32, column: i32, acc: vec4f, up_acc: vec4f) {
  let outer = batch / p.inner;
  let inner = batch % p.inner;
  let value = epilogue(acc, up_acc, bias_row(select(outer, 0, GATED != 0), inner, row, column, p.n),
                       bias_row(1, inner, row, column, p.n), residual_row(outer, inner, row, column, p.n));
  out_store4(out_row(outer, inner, row, column, p.n), value);
}
