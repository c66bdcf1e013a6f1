"""The CPU back end's micro-kernels, blocks and threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl
from harness.backends import NumpyBackend
from harness.streams import IMPLS
from harness.trial import Trial, linear
from ridgeline._options import forced_kernel
from ridgeline._schema import DTYPES

# Around the micro-tiles (4, 6 or 12 by 8, 16 or 32) and the blocks (288 by 512 by 256).
EDGES = [(m, n, 9) for m in range(1, 14) for n in (7, 8, 17, 33)] + [
    (287, 511, 255),
    (288, 512, 256),
    (289, 513, 257),
]


@pytest.mark.parametrize("shape", EDGES, ids=str)
def test_every_instruction_set_at_the_edges(shape):
    for case in (
        linear(*shape, "float32"),
        linear(*shape, activation="swiglu", integers=False, layouts={"b": "transposed"}),
    ):
        trial = Trial(NumpyBackend(), case)
        assert "baseline" in trial.kernels()
        for name in trial.kernels():
            with rl.options(num_threads=1):
                trial.run(name)


def test_thread_count_does_not_change_the_bits():
    trial = Trial(NumpyBackend(), linear(301, 700, 530, "float32", integers=False))
    results = set()
    for threads in (1, 2, 3, 7, 64):
        with rl.options(num_threads=threads):
            results.add(trial.run().tobytes())
    assert len(results) == 1


def threaded_product(_=None):
    with rl.options(num_threads=3):
        return Trial(NumpyBackend(), linear(200, 300, 400, "float32", integers=False)).run().tobytes()


def test_concurrent_callers():
    with ThreadPoolExecutor(8) as callers:
        assert len(set(callers.map(threaded_product, range(32)))) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_survive_fork():
    expected = threaded_product()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(threaded_product).get(timeout=60) == expected


@pytest.mark.parametrize("impl", IMPLS)
def test_every_instruction_set_draws_and_sums_the_same_bits(impl):
    key, results = rl.random.key(1, impl), set()
    for name in Trial(NumpyBackend(), linear(1, 1, 1)).kernels():
        with forced_kernel(name):
            arrays = [rl.random.normal(key, (300, 301), dtype) for dtype in (*DTYPES, "float64")]
            arrays += [rl.sum(array, axis) for array in arrays for axis in (0, 1)]
            results.add(b"".join(array.tobytes() for array in (*arrays, rl.random.normal_sum(key, 9999))))
    assert len(results) == 1
