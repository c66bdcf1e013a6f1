// The transforms of core/random/transforms.h. WGSL does not promise a fused fma or an exact square root, so a
// normal may differ from the CPU's in its last bits.

fn horner(x: vec4f, high: vec4f, low: vec4f, constant: f32) -> vec4f {
  var value = vec4f(high.x);
  value = fma(value, x, vec4f(high.y));
  value = fma(value, x, vec4f(high.z));
  value = fma(value, x, vec4f(high.w));
#for i 4
  value = fma(value, x, vec4f(low[${i}]));
#end
  return fma(value, x, vec4f(constant));
}

// factor * log(x), where the factor is a power of two or its negative.
fn scaled_logarithm(x: vec4f, factor: f32) -> vec4f {
  let bits = bitcast<vec4u>(x);
  let exponent = (bits - 0x3f3504f3u) & vec4u(0xff800000u);
  let f = bitcast<vec4f>(bits - exponent) - 1.0;
  let rest = horner(f, factor * vec4f(0.0873489678, -0.143076137, 0.14917995, -0.16570498),
                    factor * vec4f(0.199620694, -0.250017554, 0.333339512, -0.499999911), factor);
  return fma(f, rest, vec4f(bitcast<vec4i>(exponent)) * (factor * 0.693147182 * 0x1p-23));
}

fn opaque4(x: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(x) ^ vec4u(p.zero)); }

fn inverse_erf(u: vec4f) -> vec4f {
  // The square is rounded on its own, as in JAX. Fusing it would move the tails by hundreds of ulp.
  let w = scaled_logarithm(1.0 - opaque4(u * u), -1.0);
  var result = horner(w - 2.5, vec4f(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06),
                      vec4f(2.1858087e-04, -1.25372503e-03, -4.17768164e-03, 0.246640727), 1.50140941);
  if (any(w >= vec4f(5.0))) {
    let tail = horner(sqrt(w) - 3.0, vec4f(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03),
                      vec4f(5.73950773e-03, -7.6224613e-03, 9.43887047e-03, 1.00167406), 2.83297682);
    result = select(result, tail, w >= vec4f(5.0));
  }
  return opaque4(u * result);
}

fn unit_uniform(bits: vec4u) -> vec4f { return opaque4(bitcast<vec4f>((bits >> vec4u(9u)) | vec4u(0x3f800000u)) - 1.0); }

fn box_muller(bits: vec4u) -> vec4f {
  let number = vec4f(bitcast<vec4i>(bits.xxzz));
  let radius = sqrt(scaled_logarithm(fma(abs(number), vec4f(0x1p-31 - 0x1p-55), vec4f(0x1p-32)), -2.0));
  let x = vec4f(bitcast<vec4i>(bits.yyww)) * 0x1p-32;
  // The even components take the cosine's coefficients, and the odd ones the sine's.
  var value = vec2f(0.220080286, 0.0775602832).xyxy;
  value = fma(value, x * x, vec2f(-1.33209372, -0.598242104).xyxy);
  value = fma(value, x * x, vec2f(4.05845118, 2.55006981).xyxy);
  value = fma(value, x * x, vec2f(-4.93479538, -5.16770983).xyxy);
  value = fma(value, x * x, vec2f(1.0, 3.14159274).xyxy);
  return select(radius, -radius, number < vec4f()) * opaque4(value * vec4f(1.0, x.y, 1.0, x.w));
}

// Rounds to the type that is sampled, if that has 16 bits.
fn rounded(x: vec4f) -> vec4f {
  if (WIDTH == 16) { return from_float16(pack_halves(to_float16(x))); }
  return from_bfloat16(pack_halves(to_bfloat16(x)));
}

// Uniform or normal samples, before their last rounding.
fn reals_from(bits: vec4u) -> vec4f {
  if (WIDTH < 32) {
    const MANTISSA = select(7u, 10u, WIDTH == 16);
    let unit = unit_uniform((bits >> vec4u(u32(min(WIDTH, 16)) - MANTISSA)) << vec4u(32u - MANTISSA));
    if (NORMAL == 0) { return rounded(unit * p.span) + p.low; }
    let u = fma(unit, vec4f(2.0), vec4f(-1.0 + 0.5 / f32(1u << MANTISSA)));
    return rounded(vec4f(1.41421354)) * rounded(inverse_erf(u));
  }
  if (NORMAL == 0) { return fma(unit_uniform(bits), vec4f(p.span), vec4f(p.low)); }
  if (PHILOX != 0) { return box_muller(bits); }
  return 1.41421354 * inverse_erf(opaque4(fma(unit_uniform(bits), vec4f(2.0), vec4f(-1.0 + 0x1p-24))));
}
