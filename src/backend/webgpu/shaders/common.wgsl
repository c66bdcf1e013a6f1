// What every kernel may use. Compilers may assume that there are no NaNs or infinities, and may reorder
// floating-point arithmetic, so whatever depends on those is done on the bits.

const LOG2_E = 1.44269504;
const LOWEST = -0x1.fffffep+127f;

fn workgroup_index(id: vec3u) -> i32 { return i32(id.y * 32768u + id.x); }

// The item of a kernel that has 256 threads, with one item each.
fn item_index(id: vec3u, thread: u32) -> i32 { return workgroup_index(id) * 256 + i32(thread); }

fn ceil_div(size: i32, block: i32) -> i32 { return (size + block - 1) / block; }

// The same value, which the compiler can no longer trace to the arithmetic that made it.
fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ p.zero); }

// WGSL has no literal for it.
fn negative_infinity() -> f32 { return bitcast<f32>(0xff800000u | p.zero); }

fn is_nan(x: vec4f) -> vec4<bool> { return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u); }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }

// These propagate a NaN, which max and min need not.
fn at_least(x: vec4f, bound: f32) -> vec4f { return select(max(x, vec4f(bound)), x, is_nan(x)); }
fn at_most(x: vec4f, bound: f32) -> vec4f { return select(min(x, vec4f(bound)), x, is_nan(x)); }

fn sum_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn max_of(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }

// Which of four values exist, if there are `count`.
fn first_of_four(count: i32) -> vec4<bool> { return vec4i(0, 1, 2, 3) < vec4i(count); }

// Rounds to nearest even. WGSL's own conversions may round toward zero, and leave overflow undefined.
fn to_float16(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  let magnitude = bits & vec4u(0x7fffffffu);
  let normal = (magnitude - vec4u(0x37fff001u) + ((magnitude >> vec4u(13u)) & vec4u(1u))) >> vec4u(13u);
  let subnormal = vec4u(round(bitcast<vec4f>(min(magnitude, vec4u(0x38800000u))) * 16777216.0));
  let finite = select(min(normal, vec4u(0x7c00u)), subnormal, magnitude < vec4u(0x38800000u));
  return select(finite, vec4u(0x7e00u), is_nan(x)) | ((bits >> vec4u(16u)) & vec4u(0x8000u));
}

fn to_bfloat16(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  let rounded = (bits + vec4u(0x7fffu) + ((bits >> vec4u(16u)) & vec4u(1u))) >> vec4u(16u);
  return select(rounded, vec4u(0x7fc0u), is_nan(x));
}

// Four 16-bit values as two words, and back.
fn pack_halves(halves: vec4u) -> vec2u { return (halves.xz & vec2u(0xffffu)) | (halves.yw << vec2u(16u)); }
fn unpack_halves(words: vec2u) -> vec4u { return (words.xxyy >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu); }

fn from_float16(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }
fn from_bfloat16(words: vec2u) -> vec4f {
  return bitcast<vec4f>((words.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u));
}

// Some neighbours in an array: `count` elements from `index` on, `step` apart. A count under 1 means none.
struct Elements {
  index: i32,
  step: i32,
  count: i32,
}
