// The formulas of core/activation.h. `p.activation` is an ActivationKind.

// x / (1 + 2^exponent). WGSL leaves a division by more than 2^126 undefined, so the exponent is limited.
fn times_sigmoid(x: vec4f, exponent: vec4f) -> vec4f {
  let quotient = x / (1.0 + exp2(min(exponent, vec4f(125.0))));
  return select(quotient, x * 0.0, exponent > vec4f(125.0));
}

fn gelu(x: vec4f) -> vec4f {
  let t = min(abs(x), vec4f(16.0));
  var log_tail = vec4f(3.13344317e-05);
  log_tail = fma(log_tail, t, vec4f(-0.000747914368));
  log_tail = fma(log_tail, t, vec4f(0.00798845384));
  log_tail = fma(log_tail, t, vec4f(-0.0532303974));
  log_tail = fma(log_tail, t, vec4f(-0.458938152));
  log_tail = fma(log_tail, t, vec4f(-1.15113747));
  log_tail = fma(log_tail, t, vec4f(-1.0));
  return fma(-t, exp2(log_tail), at_least(x, 0.0));
}

fn gelu_tanh(x: vec4f) -> vec4f {
  const LINEAR = -2.0 * 0.797884561 * LOG2_E;
  return times_sigmoid(x, x * fma(x * x, vec4f(LINEAR * 0.044715), vec4f(LINEAR)));
}

fn activated(x: vec4f) -> vec4f {
  switch (p.activation) {
    case 1: { return at_least(x, 0.0); }
    case 2, 6: { return gelu(x); }
    case 3, 7: { return gelu_tanh(x); }
    case 8: { return at_least(x, 0.0) * at_least(x, 0.0); }
    case 4, 5: {
      let clamped = at_most(x, p.gate_limit);
      return times_sigmoid(clamped, -LOG2_E * p.gate_alpha * clamped);
    }
    default: { return x; }
  }
}

fn gate_factor(up: vec4f) -> vec4f { return at_least(at_most(up, p.gate_limit), -p.gate_limit) + p.up_offset; }
