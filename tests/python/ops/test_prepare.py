"""Prepared weights."""

import numpy as np
import pytest

import ridgeline as rl
from harness.quantized import AWQ, BLOCKS, MXFP4, NVFP4, ROWS, Scheme
from harness.quantized_cases import pair
from harness.trial import Gemm, Trial

PAIRS = [
    (None, None),
    (ROWS, BLOCKS),
    (None, MXFP4),
    (None, AWQ),
    (ROWS, NVFP4),
    (None, Scheme("mxfp4", (32, 1), "uint8")),
]


def run_prepared(backend, case):
    trial = Trial(backend, case)
    weight = trial.inputs["b"]
    weight.array = rl.prepare(weight.array, case.operation)
    assert isinstance(weight.array, rl.Prepared)
    assert weight.array.shape == case.b
    trial.run()


@pytest.mark.parametrize("layout", ["dense", "transposed", "offset", "odd-pitch", "strided"])
@pytest.mark.parametrize("schemes", PAIRS, ids=str)
def test_linear(backend, schemes, layout):
    for m, k in [(5, 512), (300, 416)]:
        run_prepared(backend, pair(schemes, m, 136, k, layouts={"b": layout}))


@pytest.mark.parametrize(
    "case",
    [
        Gemm("matmul", (2, 20, 256), (2, 256, 144), a_scheme=ROWS, b_scheme=BLOCKS),
        Gemm("matmul", (20, 256), (256, 64), b_scheme=Scheme("mxfp4", (32, 1), "uint8")),
        Gemm("addmm", (20, 72), (72, 40), addend=(40,)),
        Gemm("linear", (6, 256), (256,), b_scheme=MXFP4),
        Gemm("linear", (6, 0), (8, 0)),
        Gemm("linear", (6, 288), (40, 288), "float16", b_scheme=MXFP4),
        Gemm("matmul", (20, 256), (256, 64), b_scheme=Scheme("int4", (64, 1), "bfloat16", zeros=True)),
    ],
    ids=str,
)
def test_other_shapes_and_operations(backend, case):
    run_prepared(backend, case)


def test_only_an_awkward_layout_is_copied():
    weight = np.ones((8, 64), np.float16)
    assert rl.prepare(weight, rl.linear)._weight is weight
    assert rl.prepare(rl.prepare(weight, "linear"), "linear")._weight is weight
    assert rl.prepare(weight[:, :40].copy(), "linear")._weight.strides == (128, 2)
    assert rl.prepare(weight, rl.matmul)._weight.strides == (2, 128)


@pytest.mark.parametrize("k", [576, 2880, 4096])
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_prepared_four_bit_weight_takes_little_more_room(device, format, k):
    torch = pytest.importorskip("torch")
    weight = rl.quantize(torch.randn(200, k, dtype=torch.bfloat16, device=device), format, block=(1, 32))
    given, prepared = (
        sum(part.untyped_storage().nbytes() for part in torch.utils._pytree.tree_leaves(each))
        for each in (weight, rl.prepare(weight, "linear"))
    )
    assert prepared <= 1.1 * given


def test_mxfp4_as_checkpoints_store_it():
    flat = rl.quantize(np.random.default_rng(0).normal(size=(8, 96)).astype(np.float32), "mxfp4")
    blocked = rl.Quantized(flat.data.reshape(8, 3, 16), flat.scales, "mxfp4")
    x = np.ones((2, 96), np.float32)
    np.testing.assert_array_equal(rl.linear(x, rl.prepare(blocked, "linear")), rl.linear(x, flat))


@pytest.mark.parametrize(
    ("weight", "op", "error", "text"),
    [
        (np.ones((2, 2), np.float32), "conv9d", ValueError, "op is 'conv9d'"),
        ([[1.0]], "linear", TypeError, "weight is of type list"),
        (np.ones((2, 2, 2), np.float32), "linear", ValueError, r"weight has shape \[2, 2, 2\]"),
        (np.ones((2, 2), np.int32), "linear", TypeError, "weight is int32"),
        (np.ones((2, 2)), "linear", TypeError, "weight is float64"),
        (
            rl.Quantized(np.ones((2, 16), np.uint8), np.ones((2, 3), np.uint8), "mxfp4"),
            "linear",
            ValueError,
            "weight.scales has shape",
        ),
    ],
)
def test_bad_input(weight, op, error, text):
    with pytest.raises(error, match=f"^prepare: {text}"):
        rl.prepare(weight, op)


def test_it_cannot_be_written_to():
    x = np.ones((64, 64), np.float32)
    with pytest.raises(TypeError, match="out is of type Prepared"):
        rl.linear(x, x, out=rl.prepare(x.copy(), "linear"))


def test_gradients_and_compilation():
    torch = pytest.importorskip("torch")
    x, weight = torch.randn(4, 24), torch.randn(24, 8, requires_grad=True)
    rl.linear(x, rl.prepare(weight.T, "linear")).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0)[:, None].expand(24, 8))
    prepared = rl.prepare(rl.quantize(weight.detach().T, "fp8_e4m3"), "linear")
    compiled = torch.compile(lambda x, w: rl.linear(x, w), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, prepared), rl.linear(x, prepared))
    assert len(torch.utils._pytree.tree_leaves(prepared)) == 2


def test_under_jit():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.ones((4, 32))
        weight = rl.quantize(x, "mxfp4")
        np.testing.assert_array_equal(
            jax.jit(rl.linear)(x, rl.prepare(weight, "linear")), rl.linear(x, weight)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["plain", "prepared", "quantize_input", "transposed x"])
def test_a_weight_that_the_previous_kernel_writes_is_never_read_early(hopper, route):
    torch = hopper.torch
    x = torch.ones(16, 4096, dtype=torch.bfloat16, device="cuda")
    sources = [torch.full((2048, 4096), value, dtype=torch.bfloat16, device="cuda") for value in (-1, 1)]
    weight = rl.quantize(sources[0], "fp8_e4m3")
    inputs = {
        "transposed x": rl.quantize(x.T.contiguous(), "fp8_e4m3", block=(128, 1)).T,
        "quantize_input": x,
    }
    given = inputs.get(route, rl.quantize(x, "fp8_e4m3"))
    out = torch.empty(20, 16, 2048, dtype=torch.bfloat16, device="cuda")

    def rewrite_and_multiply():
        for turn, result in enumerate(out):
            rl.quantize(sources[turn % 2], "fp8_e4m3", out=weight)
            used = rl.prepare(weight, "linear") if route == "prepared" else weight
            rl.linear(given, used, quantize_input="fp8_e4m3" if given is x else None, out=result)

    # In a graph the launches follow one another closely enough to overlap.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rewrite_and_multiply()
    graph.replay()
    assert (out[0::2] == -4096).all()
    assert (out[1::2] == 4096).all()
