"""Random numbers on every back end, against the streams written out in NumPy."""

import hashlib
import math

import numpy as np
import pytest

import ridgeline as rl
from harness import streams
from harness.backends import emulated
from harness.placement import LAYOUTS, Placed
from harness.streams import sampled
from ridgeline import random
from ridgeline._frameworks.ndarray import NUMPY_DTYPES

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]

REALS = ("float32", "float16", "bfloat16", "float64")

every_impl = pytest.mark.parametrize("impl", streams.IMPLS)


def summed(backend, key, count, dtype="float32", **settings):
    return sampled(
        backend, lambda key, out: random.normal_sum(key, count, out=out, **settings), key, (), dtype
    )


def key_of(first, second, impl="threefry"):
    return random.Key(np.array([first, second], np.uint32), impl)


# From kat_vectors of Random123 1.14, by D. E. Shaw Research.
THREEFRY_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((streams.WORD,) * 2, (streams.WORD,) * 2, (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]
PHILOX_ANSWERS = [
    ((0,) * 4, (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((streams.WORD,) * 4, (streams.WORD,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def test_the_reference_gives_the_known_answers():
    for counter, key, answer in THREEFRY_ANSWERS:
        assert np.ravel(streams.threefry(key, *counter)).tolist() == list(answer)
    for counter, key, answer in PHILOX_ANSWERS:
        assert streams.philox(key, *counter).ravel().tolist() == list(answer)


def test_streams_begin_with_the_known_answers(backend):
    assert sampled(backend, random.bits, random.key(0), (), "uint64") == 0x6B200159_99BA4EFE
    got = sampled(backend, random.bits, random.key(0, "philox"), (4,), "uint32")
    assert got.tolist() == list(PHILOX_ANSWERS[0][2])


@pytest.mark.sanitize
@every_impl
@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_bits_of_any_slice(backend, impl, width):
    key = key_of(0x89ABCDEF, 0x01234567, impl)
    for count, start, total in [
        (1, 0, None),
        (1031, 0, None),
        (130, 3, 133),
        (258, 126, 1001),
        (9, 2**32 - 5, 2**32 + 4),
        (9, 2**31 - 5, 2**32 - 1),
        (9, 2**34 - 9, 2**35 + 3),
        (9, 2**53 - 10, 2**53 - 1),
    ]:
        got = sampled(backend, random.bits, key, (count,), f"uint{width}", start=start, total=total)
        np.testing.assert_array_equal(got, streams.bits(key, width, count, start, total))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [*LAYOUTS, "channels-last-padded"])
def test_any_layout_gets_the_row_major_stream(backend, layout):
    for impl, shape, dtype in [("threefry_legacy", (3, 5, 2, 7), "float32"), ("philox", (9, 130), "float16")]:
        key = random.key(1, impl)
        flat = sampled(backend, random.normal, key, (math.prod(shape),), dtype)
        np.testing.assert_array_equal(
            sampled(backend, random.normal, key, shape, dtype, layout).ravel(), flat
        )


@pytest.mark.sanitize
@every_impl
@pytest.mark.parametrize(
    ("dtype", "width", "mantissa"),
    [("float32", 32, 23), ("float16", 16, 10), ("bfloat16", 8, 7), ("float64", 64, 52)],
)
def test_unit_uniforms_are_the_top_bits(backend, impl, dtype, width, mantissa):
    key = random.key(2, impl)
    expected = (streams.bits(key, width, 777) >> (width - mantissa)) * 2.0**-mantissa
    np.testing.assert_array_equal(
        sampled(backend, random.uniform, key, (777,), dtype).astype(float), expected
    )
    scaled = sampled(backend, random.uniform, key, (777,), dtype, minval=-3, maxval=5)
    np.testing.assert_array_equal(scaled.astype(float), 8 * expected - 3)


@every_impl
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_bernoulli_compares_a_uniform(backend, impl, p):
    key = random.key(3, impl)
    got = sampled(backend, random.bernoulli, key, (515,), "bool", p=p)
    np.testing.assert_array_equal(got, (streams.bits(key, 32, 515) >> 9) * 2.0**-23 < np.float32(p))


@pytest.mark.sanitize
def test_philox_normals_are_box_muller_pairs(backend):
    key = random.key(2**40 + 4, "philox")
    got = sampled(backend, random.normal, key, (20_000,), "float32")
    np.testing.assert_allclose(got, streams.box_muller(streams.bits(key, 32, 20_000)), rtol=0, atol=2e-6)


@every_impl
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_normals_sampled_in_float32_are_rounded(backend, impl, dtype):
    key = random.key(5, impl)
    wide = sampled(backend, random.normal, key, (1001,), "float32")
    for draw_dtype in (None, "float32"):
        got = sampled(backend, random.normal, key, (1001,), dtype, draw_dtype=draw_dtype)
        np.testing.assert_array_equal(got, wide.astype(NUMPY_DTYPES[dtype]))


@every_impl
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_normals_have_tails_and_no_bias(impl, dtype):
    values = random.normal(random.key(0, impl), 2**22, dtype).astype(float)
    assert values.min() < -4 < 4 < values.max()
    assert abs(values.mean()) < 0.002


# Streams may never change, on any device. The other tests say why these bits are right.
DIGESTS = {
    "threefry": "68b4697e7f4f72ed",
    "threefry_legacy": "6e4713d969018aa8",
    "philox": "c251b71600db15cf",
}


@every_impl
@pytest.mark.parametrize("settings", [{}, {"num_sms": 3, "num_threads": 1}], ids=["whole", "limited"])
@pytest.mark.also_webgpu(False)
def test_normals_are_pinned(backend, impl, settings):
    key, digest = random.key(6, impl), hashlib.sha256()
    with rl.options(**settings):
        for dtype in REALS:
            digest.update(sampled(backend, random.normal, key, (70_001,), dtype, draw_dtype=dtype).tobytes())
            digest.update(summed(backend, key, 70_001, dtype, draw_dtype=dtype).tobytes())
            digest.update(
                sampled(backend, random.uniform, key, (999,), dtype, minval=0.1, maxval=2.8).tobytes()
            )
    assert digest.hexdigest()[:16] == DIGESTS[impl]


@pytest.mark.sanitize
@every_impl
@pytest.mark.parametrize("dtype", REALS)
def test_normal_sum_adds_up_the_normals(backend, impl, dtype):
    key = random.key(7, impl)
    for count, start in [(0, 0), (1, 2), (1027, 0), (2050, 2**32 - 1001)]:
        where = {"start": start, "total": start + count + 5}
        expected = math.fsum(sampled(backend, random.normal, key, (count,), dtype, **where).astype(float))
        relative = {"float64": 2.0**-52, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}[dtype]
        cut = 2.0 ** (-52 if dtype == "float64" else -26) * 4 * math.sqrt(count)
        assert (
            abs(float(summed(backend, key, count, dtype, **where)) - expected)
            <= relative * abs(expected) + cut
        )


@pytest.mark.parametrize(("impl", "expected"), [("threefry", -795.066), ("threefry_legacy", -1500.493)])
def test_the_two_sums_of_key_42(backend, impl, expected):
    if emulated():
        pytest.skip("too slow for the emulator")
    key = random.key(42, impl, like=Placed(backend, (1,), "float32").array)
    assert float(random.normal_sum(key, (50_000, 252))) == pytest.approx(expected, abs=0.01)
    assert float(rl.sum(random.normal(key, (50_000, 252)))) == pytest.approx(expected, abs=0.01)


@pytest.mark.sanitize
@every_impl
def test_keys_and_starts_in_device_memory(backend, impl):
    host = key_of(0xFEDCBA98, 77, impl)
    words = Placed(backend, (2,), "uint32", "strided", host.data)
    key = random.Key(words.array, impl)
    for dtype, start in [("int64", 2**33 + 1), ("uint32", 2**31 + 6), ("int32", 7)]:
        given = Placed(backend, (), dtype, values=start).array
        got = sampled(backend, random.bits, key, (50,), "uint32", start=given, total=2**34)
        np.testing.assert_array_equal(got, streams.bits(host, 32, 50, start, 2**34))
        assert summed(backend, key, 50, start=given, total=2**34) == summed(
            backend, host, 50, start=start, total=2**34
        )
    words.assert_unchanged()
    np.testing.assert_array_equal(random.split(key, (2, 3)), random.split(host, (2, 3)))
    assert random.fold_in(key, Placed(backend, (1,), "int32", values=-2).array, out=key) is key
    np.testing.assert_array_equal(key, random.fold_in(host, 2**32 - 2))


def test_philox_keys_have_counters_of_their_own(backend):
    key = random.key(2**40 + 8, "philox", like=Placed(backend, (1,), "float32").array)
    assert np.asarray(key).tolist() == [2**8, 8]
    expected = streams.philox(np.asarray(key), np.arange(300), 0, 0, 1)[:2].T
    np.testing.assert_array_equal(random.split(key, 300), expected)
    np.testing.assert_array_equal(random.fold_in(key, 299), expected[299])


def test_philox_normals_have_the_right_moments_and_tails():
    count = 1 << 24
    values = random.normal(random.key(9, "philox"), count).astype(float)
    squares = values * values
    moments = [(values, 0, 1), (squares, 1, 2), (squares * values, 0, 15), (squares * squares, 3, 96)]
    neighbours = [(values[1:] * values[:-1], 0, 1), ((squares[1:] - 1) * (squares[:-1] - 1), 0, 4)]
    for terms, mean, variance in moments + neighbours:
        assert abs(terms.mean() - mean) < 4.5 * math.sqrt(variance / count)
    for bound in (0, 1, 2, 3, 4, 4.5):
        expected = count * math.erfc(bound / math.sqrt(2)) / 2
        for beyond in (values > bound, values < -bound):
            assert abs(beyond.sum() - expected) < 4.5 * math.sqrt(expected)


@pytest.mark.gpu
@every_impl
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_stream_has_the_cpu_s_bits(impl, dtype):
    torch = pytest.importorskip("torch")
    key, count = random.key(10, impl), 1 << (26 if dtype == "float32" else 22)
    on_gpu = random.normal(key, count, dtype, like=torch.empty(0, device="cuda"))
    assert torch.equal(on_gpu.cpu(), torch.from_numpy(random.normal(key, count, dtype)))


@pytest.mark.gpu
@every_impl
def test_more_elements_than_32_bits_count(impl):
    torch = pytest.importorskip("torch")
    key, count = random.key(11, impl), 2**32 + 1000
    got = random.bits(key, count, "uint8", like=torch.empty(0, device="cuda"))[-2000:].cpu()
    np.testing.assert_array_equal(got, streams.bits(key, 8, 2000, count - 2000))
