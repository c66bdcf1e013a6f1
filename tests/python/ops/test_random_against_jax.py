"""Threefry's streams against an installed JAX on the CPU, in both layouts."""

import numpy as np
import pytest

from harness.streams import ulps_apart
from ridgeline import random

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["threefry", "threefry_legacy"])
def keys(request):
    """Yields ridgeline's key and JAX's."""
    with jax.threefry_partitionable(request.param == "threefry"), jax.enable_x64():
        yield random.key(42, request.param), jax.random.key(42)


@pytest.mark.parametrize("seed", [0, 42, -1, 2**32 + 5])
def test_seeds(seed):
    np.testing.assert_array_equal(random.key(seed), jax.random.key_data(jax.random.key(seed)))


def test_split_and_fold_in(keys):
    ours, theirs = keys
    for num in (3, (5, 30)):
        np.testing.assert_array_equal(
            random.split(ours, num), jax.random.key_data(jax.random.split(theirs, num))
        )
    for data in (0, 2**32 - 1):
        expected = jax.random.key_data(jax.random.fold_in(theirs, data))
        np.testing.assert_array_equal(random.fold_in(ours, data), expected)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *(("bits", f"uint{width}") for width in (8, 16, 32, 64)),
        *(("uniform", dtype) for dtype in ("float16", "bfloat16", "float32", "float64")),
        *(("normal", dtype) for dtype in ("float16", "bfloat16")),
    ],
)
def test_exactly_equal(keys, function, dtype):
    """There are enough samples that a 16-bit normal takes every value that it can."""
    as_jax = {"draw_dtype": dtype} if function == "normal" else {}
    ours = getattr(random, function)(keys[0], (151, 199), dtype, **as_jax)
    theirs = getattr(jax.random, function)(keys[1], (151, 199), dtype)
    assert ours.dtype == theirs.dtype
    np.testing.assert_array_equal(ours, theirs)
    if function == "normal":
        assert len(np.unique(ours.astype(float))) == (1024 if dtype == "float16" else 128)


def test_bernoulli_and_bounds(keys):
    ours, theirs = keys
    p = np.linspace(0, 1, 99, dtype=np.float32)
    np.testing.assert_array_equal(
        random.bernoulli(ours, 0.3, 99), jax.random.bernoulli(theirs, np.float32(0.3), (99,))
    )
    np.testing.assert_array_equal(random.bernoulli(ours, p), jax.random.bernoulli(theirs, p))
    for bounds in [(0.1, 2.8), (-p, 2.8)]:
        expected = jax.random.uniform(theirs, (99,), "float32", *bounds)
        np.testing.assert_allclose(random.uniform(ours, 99, "float32", *bounds), expected, rtol=0, atol=3e-7)


def test_float64_normals(keys):
    ours, theirs = keys
    got = random.normal(ours, 100_000, "float64")
    np.testing.assert_allclose(got, jax.random.normal(theirs, (100_000,), "float64"), rtol=1e-14)


def test_every_float32_normal():
    """Keys are tried until their streams have held all 2^23 inputs."""
    inputs = np.arange(1 << 23, dtype=np.uint32)
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    transform = jax.jit(lambda unit: np.float32(np.sqrt(2)) * jax.lax.erf_inv(unit * 2 + lowest))
    expected = np.asarray(transform(inputs.astype(np.float32) * np.float32(2.0**-23)))
    key = jax.random.key(0)
    np.testing.assert_array_equal(
        expected[np.asarray(jax.random.bits(key, (999,))) >> 9], jax.random.normal(key, (999,))
    )

    ours = np.full(1 << 23, np.nan, np.float32)
    for seed in range(40):
        ours[random.bits(random.key(seed), 1 << 23) >> 9] = random.normal(random.key(seed), 1 << 23)
        if not np.isnan(ours).any():
            break
    assert ulps_apart(ours, expected).max() <= 4
