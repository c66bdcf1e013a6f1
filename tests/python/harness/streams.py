"""The random streams of docs/random.md, written out plainly in NumPy."""

import numpy as np

from harness.placement import Placed

WORD = 0xFFFFFFFF
IMPLS = ("threefry", "threefry_legacy", "philox")


def _words(*values):
    return [np.array(value, np.uint64, ndmin=1) & np.uint64(WORD) for value in values]


def threefry(key, a, b):
    first, second, a, b = _words(*key, a, b)
    schedule = (first, second, first ^ second ^ 0x1BD11BDA)
    a, b = (a + first) & WORD, (b + second) & WORD
    for step in range(20):
        rotation = (13, 15, 26, 6, 17, 29, 16, 24)[step % 8]
        a = (a + b) & WORD
        b = ((b << rotation | b >> (32 - rotation)) & WORD) ^ a
        if step % 4 == 3:
            injection = step // 4 + 1
            a, b = (
                (a + schedule[injection % 3]) & WORD,
                (b + schedule[(injection + 1) % 3] + injection) & WORD,
            )
    return a, b


def philox(key, *counter):
    first, second, a, b, c, d = _words(*key, *counter)
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ first, right & WORD, left >> 32 ^ d ^ second, left & WORD
        first, second = (first + 0x9E3779B9) & WORD, (second + 0xBB67AE85) & WORD
    return np.stack(np.broadcast_arrays(a, b, c, d))


def _legacy_block(key, words, index):
    half = (words + 1) // 2
    lower = np.where(index < half, index, index - half)
    a, b = threefry(key, lower, np.where(lower + half == words, 0, lower + half))
    return np.where(index < half, a, b)


def _legacy_words(key, words, index):
    if words < WORD:
        return _legacy_block(key, words, index)
    block = index // WORD
    own = [_legacy_block(key, 2 * (words // WORD + 1), 2 * block + half) for half in (0, 1)]
    return _legacy_block(
        own, np.where(block < words // WORD, WORD, words % WORD).astype(np.uint64), index % WORD
    )


def _philox_words(key, index):
    return np.choose((index % 4).astype(int), philox(key, index // 4, index // 4 >> 32, 0, 0))


def bits(key, width, count, start=0, total=None):
    words, total = np.asarray(key), start + count if total is None else total
    index = np.arange(count, dtype=np.uint64) + np.uint64(start)
    if key.impl == "threefry":
        a, b = threefry(words, index >> 32, index)
        sampled = a << 32 | b if width == 64 else a ^ b
    elif key.impl == "philox" and width == 64:
        sampled = _philox_words(words, 2 * index) << 32 | _philox_words(words, 2 * index + 1)
    elif key.impl == "philox":
        sampled = _philox_words(words, index)
    elif width == 64:
        sampled = _legacy_words(words, 2 * total, index) << 32 | _legacy_words(
            words, 2 * total, total + index
        )
    else:
        sampled = _legacy_words(words, -(-total * width // 32), index * width // 32) >> index * width % 32
    return sampled.astype(f"uint{width}")


def box_muller(words):
    """Computes in float64, starting from the float32 uniform that the kernels take the radius from."""
    a, b = (words[first::2].view(np.int32).astype(np.float32).astype(float) for first in (0, 1))
    uniform = (abs(a) * (1 - 2.0**-24) * 2.0**-31 + 2.0**-32).astype(np.float32)
    radius, angle = np.copysign(np.sqrt(-2 * np.log(uniform.astype(float))), a), np.pi * b * 2.0**-32
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).reshape(-1)


def ulps_apart(first, second):
    integers = [
        np.asarray(array).view(f"i{array.dtype.itemsize}").astype(np.int64) for array in (first, second)
    ]
    return np.abs(integers[0] - integers[1])


def sampled(backend, function, key, shape, dtype, layout="dense", **settings):
    out = Placed(backend, shape, dtype, layout)
    with backend.watch_allocations():
        assert function(key, out=out.array, **settings) is out.array
    buffer = out.download()
    with np.errstate(invalid="ignore"):
        out.values_after_writing(buffer)
    return out.inside(buffer).copy()
