// The epilogue of core/epilogue.h, on four neighbours.
fn epilogue(acc: vec4f, up_acc: vec4f, bias_at: Elements, up_bias_at: Elements, residual_at: Elements) -> vec4f {
  var value = p.alpha * acc;
  if (bias_present) { value = fma(vec4f(p.bias_scale), bias_load4(bias_at), value); }
  value = activated(value);
#if GATED
  var up = p.alpha * up_acc;
  if (bias_present) { up = fma(vec4f(p.bias_scale), bias_load4(up_bias_at), up); }
  value *= gate_factor(up);
#end
  if (residual_present) {
    value = fma(vec4f(p.residual_scale), residual_load4(residual_at), value);
    if (p.relu_after_residual != 0) { value = at_least(value, 0.0); }
  }
  return value;
}
