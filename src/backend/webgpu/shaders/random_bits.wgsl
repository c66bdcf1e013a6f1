// The streams of problem/random/samples.h, four elements at a time. A 64-bit number is (low, high).

fn add64(a: vec2u, b: vec2u) -> vec2u {
  let low = a.x + b.x;
  return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn multiply_wide(a: u32, b: u32) -> vec2u {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return vec2u(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

fn shifted_down(a: vec2u, shift: u32) -> vec2u { return vec2u((a.x >> shift) | (a.y << (32u - shift)), a.y >> shift); }

// Four pairs of words.
struct Pairs {
  first: vec4u,
  second: vec4u,
}

fn threefry_rounds(given: Pairs, rotations: vec4u, first_key: u32, second_key: u32) -> Pairs {
  var a = given.first;
  var b = given.second;
#for i 4
  a += b;
  b = ((b << vec4u(rotations[${i}])) | (b >> vec4u(32u - rotations[${i}]))) ^ a;
#end
  return Pairs(a + first_key, b + second_key);
}

fn threefry(key: vec2u, counters: Pairs) -> Pairs {
  const EVEN = vec4u(13u, 15u, 26u, 6u);
  const ODD = vec4u(17u, 29u, 16u, 24u);
  let parity = key.x ^ key.y ^ 0x1bd11bdau;
  var state = Pairs(counters.first + key.x, counters.second + key.y);
  state = threefry_rounds(state, EVEN, key.y, parity + 1u);
  state = threefry_rounds(state, ODD, parity, key.x + 2u);
  state = threefry_rounds(state, EVEN, key.x, key.y + 3u);
  state = threefry_rounds(state, ODD, key.y, parity + 4u);
  return threefry_rounds(state, EVEN, parity, key.x + 5u);
}

fn philox(given_key: vec2u, counter: vec4u) -> vec4u {
  var key = given_key;
  var words = counter;
  for (var turn = 0; turn < 10; turn++) {
    let left = multiply_wide(0xd2511f53u, words.x);
    let right = multiply_wide(0xcd9e8d57u, words.z);
    words = vec4u(right.y ^ words.y ^ key.x, right.x, left.y ^ words.w ^ key.y, left.x);
    key += vec2u(0x9e3779b9u, 0xbb67ae85u);
  }
  return words;
}

// In JAX's legacy layout, the two outputs of one hash become words j and j + half of an array of `size` words.
fn words_of_block(key: vec2u, size: u32, indices: vec4u) -> vec4u {
  let half = size - size / 2u;
  let in_first_half = indices < vec4u(half);
  let lower = select(indices - half, indices, in_first_half);
  let both = threefry(key, Pairs(lower, select(lower + half, vec4u(), lower + half == vec4u(size))));
  return select(both.second, both.first, in_first_half);
}

// The words at these distances from `first`. A long array is cut into blocks of 2^32 - 1 words, each with a key of
// its own.
fn legacy_words(key: vec2u, first: vec2u, distances: vec4u) -> vec4u {
  if (p.whole_blocks == 0u) { return words_of_block(key, p.last_block_words, first.x + distances); }
  var words = vec4u();
  for (var i = 0; i < 4; i++) {
    let index = add64(first, vec2u(distances[i], 0u));
    let carry = u32(index.x >= 0xffffffffu - index.y);
    let block = index.y + carry;
    let own_key = words_of_block(key, 2u * (p.whole_blocks + 1u), 2u * block + vec4u(0u, 1u, 0u, 1u)).xy;
    let size = select(p.last_block_words, 0xffffffffu, block < p.whole_blocks);
    words[i] = words_of_block(own_key, size, vec4u(index.x + index.y + carry)).x;
  }
  return words;
}

// The random bits of the four elements from `first`, a multiple of 4. `first` in the result has their high words.
fn bits_from(key: vec2u, first: vec2u) -> Pairs {
  const STEPS = vec4u(0u, 1u, 2u, 3u);
  let pair = shifted_down(first, 1u);
#if LEGACY
  if (WIDTH == 64) {
    return Pairs(legacy_words(key, first, STEPS), legacy_words(key, add64(first, vec2u(p.total_low, p.total_high)), STEPS));
  }
  // Narrower values are packed into words, from the low end.
  const SHARING = u32(16 / WIDTH);
  let word = select(first, shifted_down(first, max(SHARING, 1u)), SHARING > 0u);
  return Pairs(vec4u(), legacy_words(key, word, STEPS >> vec4u(SHARING)) >> (STEPS * u32(WIDTH) % 32u));
#else
  #if PHILOX
  if (DERIVES_KEYS != 0 || WIDTH == 64) {
    let one = philox(key, vec4u(pair, 0u, u32(DERIVES_KEYS)));
    let two = philox(key, vec4u(pair.x + 1u, pair.y, 0u, u32(DERIVES_KEYS)));
    return Pairs(vec4u(one.xz, two.xz), select(vec4u(one.yw, two.yw), vec4u(one.xy, two.xy), DERIVES_KEYS != 0));
  }
  return Pairs(vec4u(), philox(key, vec4u(shifted_down(first, 2u), 0u, 0u)));
  #else
  if (DERIVES_KEYS != 0) {
    let children = threefry(key, Pairs(vec4u(pair.y), pair.x + STEPS));
    return Pairs(vec4u(), vec4u(children.first.x, children.second.x, children.first.y, children.second.y));
  }
  let both = threefry(key, Pairs(vec4u(first.y), first.x + STEPS));
  return Pairs(both.first, select(both.first ^ both.second, both.second, WIDTH == 64));
  #end
#end
}

fn current_key() -> vec2u {
  if (!key_present) { return vec2u(p.key0, p.key1); }
  return vec2u(key_bits(key_at(0, 0, 0, 0)), key_bits(key_at(0, 0, 0, 1)));
}

fn current_start() -> vec2u {
  let start = vec2u(p.start_low, p.start_high);
  if (!offset_present) { return start; }
  let low = offset_bits(offset_at(0, 0, 0, 0));
  if (DERIVES_KEYS != 0) { return add64(start, multiply_wide(low, 2u)); }
  let extension = select(u32(i32(low) >> 31u), 0u, p.offset_is_unsigned != 0);
  return add64(start, vec2u(low, select(extension, offset_high_bits(offset_at(0, 0, 0, 0)), offset_bytes == 8)));
}
