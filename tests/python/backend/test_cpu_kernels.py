"""The CPU back end's micro-kernels, blocks and threads."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ridgeline as rl
from harness.backends import NumpyBackend
from harness.process import python, run_python
from harness.quantized import AWQ, BLOCKS, INT4, INT8, MXFP4, NVFP4, VALUE_TYPES, Scheme
from harness.quantized_cases import E5M2, MXFP8, PACKED, PER_ROW, PER_TENSOR, pair
from harness.streams import IMPLS
from harness.trial import Trial, linear
from ridgeline._ops.options import forced_kernel
from ridgeline._ops.schema import DTYPES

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
        assert trial.kernels()[-1] in ("baseline", "neon")
        for name in trial.kernels():
            with rl.options(num_threads=1):
                trial.run(name)


@pytest.mark.parametrize("shape", [(1, 1, 128), (1, 35, 450), (4, 6, 16384 + 160)], ids=str)
@pytest.mark.parametrize(
    "weight",
    [
        *DTYPES,
        AWQ,
        INT4,
        INT8,
        BLOCKS,
        E5M2,
        MXFP4,
        MXFP8,
        NVFP4,
        PACKED,
        PER_ROW,
        PER_TENSOR,
        Scheme(block=(3, 512)),
    ],
    ids=str,
)
def test_every_instruction_set_streams_every_format(weight, shape):
    schemes, dtype = ((None, None), weight) if weight in DTYPES else ((None, weight), "float32")
    for settings in (
        {"layouts": {"b": "offset", "b_scales": "transposed"}},
        {"activation": "geglu", "gate_layout": "interleaved", "integers": False},
    ):
        trial = Trial(NumpyBackend(), pair(schemes, *shape, dtype=dtype, out_dtype="float32", **settings))
        for name in trial.kernels():
            trial.run(name)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "mxfp4"])
def test_every_instruction_set_streams_every_code(format):
    codes = np.zeros((256, 256), np.uint8)
    codes[np.arange(256), np.arange(256) * 7 % 256] = np.arange(256)
    if format == "mxfp4":
        weight = rl.Quantized(codes, np.full((256, 16), 127, np.uint8), format)
    else:
        weight = rl.Quantized(codes.view(VALUE_TYPES[format]), np.ones((2, 2), np.float32), format)
    x = np.arange(1, 1 + weight.shape[1], dtype=np.float32)
    for name in Trial(NumpyBackend(), linear(1, 1, 1)).kernels():
        with forced_kernel(name):
            np.testing.assert_array_equal(rl.linear(x, weight), (rl.dequantize(weight) * x).sum(1))


def test_the_instruction_set_can_be_limited(monkeypatch):
    script = """
import hashlib, numpy as np, ridgeline as rl
from ridgeline._ops.devices import find_device
x = rl.random.normal(rl.random.key(0), (3, 70, 9, 33), "float16")
results = rl.layer_norm(x), rl.group_norm(x, 7, activation="silu"), rl.group_norm(x.swapaxes(1, 3), 3)
print(find_device("cpu").architecture, hashlib.sha1(b"".join(map(np.ndarray.tobytes, results))).hexdigest())
"""
    hashes = set()
    for name in Trial(NumpyBackend(), linear(1, 1, 1)).kernels():
        monkeypatch.setenv("RIDGELINE_CPU_PATH", name)
        used, bits = run_python(script).split()
        assert used == name
        hashes.add(bits)
    assert len(hashes) == 1
    monkeypatch.setenv("RIDGELINE_CPU_PATH", "mmx")
    assert "RIDGELINE_CPU_PATH is 'mmx', but on this CPU must be one of" in python("-c", script).stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_follow_the_caller_s_affinity_and_limit():
    script = """
import os, numpy as np, ridgeline as rl
x = np.ones((600, 600), np.float32)
before = set(os.listdir("/proc/self/task"))
def workers():
    for _ in range(20):
        rl.matmul(x, x)
    return [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before]
first, second = sorted(os.sched_getaffinity(0))[:2]
with rl.options(num_threads=1):
    assert workers() == []
os.sched_setaffinity(0, {first})
assert workers() == []
os.sched_setaffinity(0, {first, second})
assert workers() == [{first, second}]
os.sched_setaffinity(0, {second})
with rl.options(num_threads=2):
    print(workers() == [{second}])
"""
    assert run_python(script) == "True"


@pytest.mark.parametrize("rows", [2, 301])
def test_thread_count_does_not_change_the_bits(rows):
    trial = Trial(NumpyBackend(), linear(rows, 700, 530, "float32", integers=False))
    results = set()
    for threads in (1, 2, 3, 7, 64):
        with rl.options(num_threads=threads):
            results.add(trial.run().tobytes())
    assert len(results) == 1


def threaded_gemm(_=None):
    with rl.options(num_threads=3):
        return Trial(NumpyBackend(), linear(200, 300, 400, "float32", integers=False)).run().tobytes()


def test_concurrent_callers():
    with ThreadPoolExecutor(8) as callers:
        assert len(set(callers.map(threaded_gemm, range(32)))) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_survive_fork():
    expected = threaded_gemm()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(threaded_gemm).get(timeout=60) == expected


@pytest.mark.parametrize("impl", IMPLS)
def test_every_instruction_set_samples_and_sums_the_same_bits(impl):
    key, results = rl.random.key(1, impl), set()
    for name in Trial(NumpyBackend(), linear(1, 1, 1)).kernels():
        with forced_kernel(name):
            arrays = [rl.random.normal(key, (300, 301), dtype) for dtype in (*DTYPES, "float64")]
            arrays += [rl.sum(array, axis) for array in arrays for axis in (0, 1)]
            results.add(b"".join(array.tobytes() for array in (*arrays, rl.random.normal_sum(key, 9999))))
    assert len(results) == 1
