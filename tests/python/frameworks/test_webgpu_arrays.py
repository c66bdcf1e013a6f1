"""`to_device`, `to_numpy`, and the arrays between them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ridgeline as rl
from harness.calls import CALLS, assert_close, operands_of
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._frameworks.webgpu import array

pytestmark = [pytest.mark.webgpu, pytest.mark.usefixtures("webgpu")]

UNSUPPORTED = (
    "quantize",
    "quantised linear",
    "grouped_linear",
    "moe",
    "routed_moe",
    "conv3d",
    "FP8 attention",
    "FP8 cache",
    "merge_attention",
    "indexer_logits",
    "indexer_logits_paged",
    "rope",
    "route",
    "sample",
)


def on_device(values):
    return rl.to_device(values, "webgpu")


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_gives_the_cpu_s_result_or_says_that_it_is_unsupported(name):
    function, operands = CALLS[name][0], operands_of(name)
    if name in UNSUPPORTED:
        with pytest.raises(RuntimeError, match="not supported on webgpu:0"):
            function(*map(on_device, operands))
    else:
        assert_close(rl.to_numpy(function(*map(on_device, operands))), function(*operands))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "int32", "int64", "uint8", "bool", "uint64"]
)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1, ::-2, None, 1:],
        lambda x: x[2, 4, 6],
        lambda x: x[:, :0],
        lambda x: x.swapaxes(0, 1).reshape(5, -1),
        lambda x: x.reshape(15, 7)[3:],
    ],
)
def test_views_are_numpy_s(dtype, view):
    values = (np.arange(105).reshape(3, 5, 7) % 50).astype(NUMPY_DTYPES[dtype])
    for got in (view(on_device(values)), on_device(view(values))):
        np.testing.assert_array_equal(rl.to_numpy(got), view(values), strict=True)


def test_channels_last_images_stay_so():
    images = np.ones((2, 5, 6, 8), np.float16).transpose(0, 3, 1, 2)
    assert on_device(images).strides == rl.to_numpy(on_device(images)).strides == images.strides


def test_assignment_may_overlap_and_converts():
    x = on_device(np.arange(6, dtype=np.float16))
    x[1:] = x[:-1]
    x[0] = 7
    x[4:] = on_device(np.array([0.5], np.float32))
    assert x.tolist() == [7, 0, 1, 2, 0.5, 0.5]


def test_arithmetic_stays_on_the_device():
    x = on_device(np.arange(4, dtype=np.float16).reshape(2, 2))
    result = (np.float32(2) * x + x[0] - 1) / np.array([1, 2])
    assert (result.device, result.tolist()) == ("webgpu", [[-1, 1], [3, 3]])
    with pytest.raises(TypeError, match="no comparisons"):
        assert x == x


def test_a_pickle_and_a_deep_copy_hold_the_values():
    x = on_device(np.arange(4, dtype=np.float32))
    copies = pickle.loads(pickle.dumps(x)), copy.deepcopy(x)
    rl.fill(x, 0)
    assert [each.tolist() for each in copies] == [[0, 1, 2, 3]] * 2


def test_other_frameworks_arrays():
    torch, jax, mx = (pytest.importorskip(name) for name in ("torch", "jax", "mlx.core"))
    for x in (
        torch.arange(3.0, requires_grad=True).bfloat16(),
        jax.numpy.arange(3, dtype="bfloat16"),
        mx.arange(3).astype(mx.bfloat16),
    ):
        assert (on_device(x).dtype.name, on_device(x).tolist()) == ("bfloat16", [0, 1, 2])


def test_bad_input():
    x = np.ones((2, 2), np.float32)
    for call, error, message in [
        (lambda: rl.to_device(x, "cuda"), ValueError, "device is 'cuda', but must be 'webgpu'"),
        (lambda: on_device([1.0]), TypeError, "to_device: x is of type list"),
        (lambda: on_device(np.ones(2)), TypeError, "float64, which is not supported on WebGPU"),
        (lambda: rl.matmul(on_device(x), x), TypeError, "b is a numpy array, but must be a webgpu array"),
        (lambda: rl.sum(on_device(x), out_dtype="float64"), RuntimeError, "float64, which is not supported"),
        (lambda: on_device(x)[[0, 1]], TypeError, "must be an integer or a slice"),
        (lambda: on_device(x)[2], IndexError, "out of bounds"),
        (lambda: on_device(x).reshape(3), ValueError, "cannot reshape"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_recycled_memory_keeps_queued_results_right():
    results = [rl.sum(on_device(np.full(1000, step, np.float32))) for step in range(100)]
    assert list(map(float, results)) == [1000 * step for step in range(100)]


def test_threads_share_the_device():
    def work(seed):
        x = on_device(np.full((8, 8), seed, np.float32))
        return [float(rl.sum(rl.matmul(x, x))) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[512.0 * seed**2] * 20 for seed in range(4)]


@pytest.mark.parametrize(
    "function", ["add", "sub", "mul", "div", "sigmoid", "tanh", "relu", "gelu", "gelu_tanh", "silu"]
)
def test_pointwise_functions_are_pytorch_s(function):
    torch = pytest.importorskip("torch")
    a = torch.cat([torch.linspace(-12, 12, 994), torch.tensor([1e-5, -1e4, 1e4, 0, 0.05, torch.nan])]).view(
        10, 100
    )
    b = torch.linspace(1, 3, 100)
    if function in ("add", "sub", "mul", "div"):
        expected = getattr(torch, function)(a.double(), b)
    elif function == "gelu_tanh":
        expected = torch.nn.functional.gelu(a.double(), approximate="tanh")
    else:
        expected = getattr(torch.nn.functional, function)(a.double())
    for place in (rl.to_numpy, on_device):
        got = array.pointwise(function, place(a), place(b), out=place(torch.empty(100, 10).T))
        np.testing.assert_allclose(rl.to_numpy(got), expected, rtol=4e-6, atol=4e-7)


@pytest.mark.parametrize("columns", [1, 77, 4100])
def test_softmax_is_pytorch_s(columns):
    torch = pytest.importorskip("torch")
    x = 9 * torch.randn(3, 5, columns, generator=torch.Generator().manual_seed(0))
    x[1, 1, 1:], x[2, 2] = -torch.inf, -torch.inf
    for place in (rl.to_numpy, on_device):
        np.testing.assert_allclose(
            rl.to_numpy(array.softmax(place(x))), x.double().softmax(-1), rtol=2e-5, atol=1e-30
        )


def test_normals_are_within_their_bound_of_the_cpu_s():
    like = on_device(np.zeros(1, np.float32))
    for impl in ("threefry", "threefry_legacy", "philox"):
        key = rl.random.key(42, impl)
        got, expected = (rl.to_numpy(rl.random.normal(key, 1 << 21, like=each)) for each in (like, None))
        assert (abs(got - expected) <= 2.0**-20 * np.maximum(abs(expected), 1)).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_number_may_be_the_left_operand(webgpu, dtype):
    host = np.array([[1, -2], [0.5, 4]], dtype)
    x = rl.to_device(host, "webgpu")
    for function in (lambda a: 3 - a, lambda a: 1 / a, lambda a: -a):
        np.testing.assert_array_equal(rl.to_numpy(function(x)), function(host), strict=True)
