// The functions through which a kernel reads and writes the array X, whatever its dtype and alignment. An index
// counts elements from the start of the binding. An absent array reads as zeros.
//
// In a VECTORIZED array the neighbours are contiguous and aligned, and there are either none or a whole vector.

const ${X}_present = ${PRESENT} != 0;
const ${X}_bytes = ${BYTES};

fn ${X}_at(i0: i32, i1: i32, i2: i32, i3: i32) -> i32 {
  return p.${X}_first + i0 * p.${X}_stride0 + i1 * p.${X}_stride1 + i2 * p.${X}_stride2 + i3 * p.${X}_stride3;
}

// The elements from that one along the last axis, which has `size` of them.
fn ${X}_row(i0: i32, i1: i32, i2: i32, i3: i32, size: i32) -> Elements {
  return Elements(${X}_at(i0, i1, i2, i3), p.${X}_stride3, size - i3);
}

fn ${X}_word(word: i32) -> u32 {
#if !PRESENT
  return 0u;
#else
  #if WORD
  return ${BINDING}[word];
  #end
  #if ATOMIC
  return atomicLoad(&${BINDING}[word]);
  #end
  #if TWO_WORDS
  return ${BINDING}[word >> 1u][word & 1];
  #end
  #if FOUR_WORDS
  return ${BINDING}[word >> 2u][word & 3];
  #end
#end
}

// An element's bits, or the low 32 of them.
fn ${X}_bits(index: i32) -> u32 {
#if EIGHT_BYTES
  return ${X}_word(2 * index);
#else
  #if FOUR_BYTES
  return ${X}_word(index);
  #else
  let byte = index * ${BYTES};
  return extractBits(${X}_word(byte >> 2u), u32(byte & 3) * 8u, ${BYTES}u * 8u);
  #end
#end
}

fn ${X}_high_bits(index: i32) -> u32 {
#if EIGHT_BYTES
  return ${X}_word(2 * index + 1);
#else
  return 0u;
#end
}

// An int32 or int64 element, clamped to lie from 0 to `most`.
fn ${X}_clamped(index: i32, most: i32) -> i32 {
  let low = ${X}_bits(index);
  let high = select(i32(low) >> 31u, i32(${X}_high_bits(index)), ${BYTES} == 8);
  return select(select(i32(min(low, u32(most))), most, high > 0), 0, high < 0);
}

// Up to four elements as they were loaded, with 16-bit ones packed into two words. A kernel that prefetches
// decodes them later, so that it does not wait for the load.
fn ${X}_raw4(at: Elements) -> vec4u {
  var raw = vec4u();
#if VECTORIZED
  if (at.count > 0) {
  #if FOUR_BYTES
    raw = ${BINDING}[at.index >> 2u];
  #else
    #if TWO_WORDS
    raw = vec4u(${BINDING}[at.index >> 2u], 0u, 0u);
    #else
    raw = vec4u(${X}_bits(at.index), ${X}_bits(at.index + 1), ${X}_bits(at.index + 2), ${X}_bits(at.index + 3));
    #end
  #end
  }
#else
  #for i 4
  if (at.count > ${i}) { raw[${i}] = ${X}_bits(at.index + ${i} * at.step); }
  #end
  #if TWO_BYTES
  raw = vec4u(pack_halves(raw), 0u, 0u);
  #end
#end
  return raw;
}

fn ${X}_decode4(raw: vec4u) -> vec4f {
#if FLOAT16
  return from_float16(raw.xy);
#else
  #if BFLOAT16
  return from_bfloat16(raw.xy);
  #else
  return bitcast<vec4f>(raw);
  #end
#end
}

fn ${X}_load4(at: Elements) -> vec4f { return ${X}_decode4(${X}_raw4(at)); }
fn ${X}_load(index: i32) -> f32 { return ${X}_decode4(vec4u(${X}_bits(index), 0u, 0u, 0u)).x; }

// The 16 bytes that a subgroup matrix takes: eight float16 values as they are, or else four values in fp32.
fn ${X}_chunk(at: Elements) -> vec4u {
#if !CHUNKED
  return bitcast<vec4u>(${X}_load4(at));
#else
  #if VECTORIZED
  var chunk = vec4u();
  if (at.count > 0) { chunk = ${BINDING}[at.index >> 3u]; }
  return chunk;
  #else
  return vec4u(${X}_raw4(at).xy, ${X}_raw4(Elements(at.index + 4 * at.step, at.step, at.count - 4)).xy);
  #end
#end
}

#if WRITTEN
fn ${X}_encode4(values: vec4f) -> vec4u {
  #if FLOAT16
  return to_float16(values);
  #else
    #if BFLOAT16
  return to_bfloat16(values);
    #else
  return bitcast<vec4u>(values);
    #end
  #end
}

// The values that a store would keep.
fn ${X}_rounded(values: vec4f) -> vec4f {
  #if TWO_BYTES
  return ${X}_decode4(vec4u(pack_halves(${X}_encode4(values)), 0u, 0u));
  #else
  return values;
  #end
}

  #if !VECTORIZED
fn ${X}_put_word(word: i32, bits: u32) {
    #if PRESENT
      #if ATOMIC
  atomicStore(&${BINDING}[word], bits);
      #else
  ${BINDING}[word] = bits;
      #end
    #end
}

// Only an element of eight bytes has a use for `high`.
fn ${X}_put(index: i32, bits: u32, high: u32) {
    #if EIGHT_BYTES
  ${X}_put_word(2 * index, bits);
  ${X}_put_word(2 * index + 1, high);
    #else
      #if FOUR_BYTES
  ${X}_put_word(index, bits);
      #else
        #if PRESENT
  let byte = index * ${BYTES};
  let shift = u32(byte & 3) * 8u;
  let mask = ((1u << (${BYTES}u * 8u)) - 1u) << shift;
  atomicAnd(&${BINDING}[byte >> 2u], ~mask);
  atomicOr(&${BINDING}[byte >> 2u], (bits << shift) & mask);
        #end
      #end
    #end
}

fn ${X}_store(index: i32, value: f32) { ${X}_put(index, ${X}_encode4(vec4f(value)).x, 0u); }
  #end

fn ${X}_put4(at: Elements, bits: vec4u, high: vec4u) {
  #if VECTORIZED
  if (at.count > 0) {
    #if FOUR_BYTES
    ${BINDING}[at.index >> 2u] = bits;
    #else
      #if TWO_BYTES
    ${BINDING}[at.index >> 2u] = pack_halves(bits);
      #else
    ${BINDING}[at.index >> 2u] = dot(bits & vec4u(0xffu), vec4u(1u, 0x100u, 0x10000u, 0x1000000u));
      #end
    #end
  }
  #else
  for (var i = 0; i < min(at.count, 4); i++) { ${X}_put(at.index + i * at.step, bits[i], high[i]); }
  #end
}

fn ${X}_store4(at: Elements, values: vec4f) { ${X}_put4(at, ${X}_encode4(values), vec4u()); }
#end
