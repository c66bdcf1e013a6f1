// Where a GEMM's operands and results are. A gated GEMM's b and bias have the up projection at outer index 1.

// The neighbours from (row, k) on: along K if the operand is K-major, and otherwise along its rows.
fn a_elements(batch: i32, row: i32, k: i32) -> Elements {
  let index = a_at(batch / p.inner, batch % p.inner, row, k);
#if A_K_MAJOR
  return Elements(index, p.a_stride3, select(0, p.k - k, row < p.m));
#else
  return Elements(index, p.a_stride2, select(0, p.m - row, k < p.k));
#end
}

fn b_elements(batch: i32, up: i32, column: i32, k: i32) -> Elements {
  let index = b_at(select(batch / p.inner, up, GATED != 0), batch % p.inner, column, k);
#if B_K_MAJOR
  return Elements(index, p.b_stride3, select(0, p.k - k, column < p.n));
#else
  return Elements(index, p.b_stride2, select(0, p.n - column, k < p.k));
#end
}

fn write_result(batch: i32, row: i32, column: i32, acc: vec4f, up_acc: vec4f) {
  let outer = batch / p.inner;
  let inner = batch % p.inner;
  let value = epilogue(acc, up_acc, bias_row(select(outer, 0, GATED != 0), inner, row, column, p.n),
                       bias_row(1, inner, row, column, p.n), residual_row(outer, inner, row, column, p.n));
  out_store4(out_row(outer, inner, row, column, p.n), value);
}
