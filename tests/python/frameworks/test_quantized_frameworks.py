"""Quantised arrays under PyTorch's and JAX's machinery."""

import numpy as np
import pytest

import ridgeline as rl
from harness import quantized_cases
from harness.backends import TorchBackend
from harness.process import run_python
from harness.trial import Trial

FORMATS = ["fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4"]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


def layer(x, weight, bias, format):
    """Every way into and out of a Quantized."""
    hidden = rl.linear(rl.quantize(x, format), weight, bias, activation="swiglu", out_format=format)
    rebuilt = rl.Quantized(hidden.data, hidden.scales, format, hidden.block, global_scale=hidden.global_scale)
    packed = rl.quantize(x, "fp8_e4m3", block=(1, 32), scale_format="ue8m0_packed")
    return (
        hidden,
        rl.dequantize(rebuilt),
        rl.matmul(packed, weight.T),
        rl.linear(x, weight, quantize_input=format),
    )


@pytest.mark.parametrize("case", quantized_cases.CASES[::11], ids=str)
def test_cases_on_cpu_tensors(case):
    Trial(TorchBackend("cpu"), case).run()


@pytest.mark.parametrize("format", FORMATS)
def test_compile(torch, device, format):
    weight = rl.quantize(torch.randn(320, 160, device=device), format)
    bias = torch.randn(320, device=device)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if format == "fp8_e4m3" else "aot_eager"
    )
    for rows in (5, 9):
        x = torch.randn(2, rows, 160, device=device, dtype=torch.bfloat16)
        got, expected = compiled(x, weight, bias, format), layer(x, weight, bias, format)
        assert isinstance(got[0], rl.Quantized)
        assert torch.equal(got[0].data.view(torch.uint8), expected[0].data.view(torch.uint8))
        assert all(map(torch.equal, got[1:], expected[1:]))


def test_compile_with_out(torch, device):
    x = torch.randn(4, 64, device=device)
    q, out = rl.quantize(torch.zeros_like(x), "mxfp4"), torch.zeros(4, 4, device=device)
    torch.compile(
        lambda: rl.linear(x, rl.quantize(x, "mxfp4", out=q), out=out), fullgraph=True, backend="aot_eager"
    )()
    assert torch.equal(out, rl.linear(x, rl.quantize(x, "mxfp4")))


@pytest.mark.parametrize("format", FORMATS)
def test_meta_tensors_have_the_real_shapes(torch, format):
    def described(device):
        weight = rl.quantize(torch.ones(2, 130, 300, device=device)[0], format)
        columns = rl.quantize(
            torch.ones(2, 130, 300, device=device), format, block=(4, 1), scale_format="ue8m0_packed"
        )
        results = layer(
            torch.ones(3, 300, device=device),
            rl.quantize(torch.ones(132, 300, device=device), format),
            None,
            format,
        )
        return [
            (leaf.shape, leaf.dtype) for leaf in torch.utils._pytree.tree_leaves((weight, columns, results))
        ]

    assert described("meta") == described("cpu")


def test_gradients_are_refused(torch, device):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    result = rl.linear(x, rl.quantize(x.detach(), "mxfp4"))
    with pytest.raises(
        RuntimeError, match="linear: a call with a quantised argument or result has no gradient"
    ):
        result.sum().backward()


def test_autocast_casts_the_plain_operand(torch, device):
    x = torch.randn(4, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        weight = rl.quantize(x, "fp8_e4m3")
        got = rl.linear(x, weight)
    assert torch.equal(got, rl.linear(x.bfloat16(), rl.quantize(x, "fp8_e4m3")))


def test_native_narrow_dtypes(torch):
    q = rl.quantize(torch.randn(4, 64), "mxfp4")
    native = rl.Quantized(q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu), "mxfp4")
    assert torch.equal(rl.dequantize(native), rl.dequantize(q))


@pytest.mark.gpu
def test_scales_on_another_device(torch):
    q = rl.quantize(torch.ones(4, 128, device="cuda"), "fp8_e4m3")
    with pytest.raises(ValueError, match=r"weight\.scales is on cpu, but must be on cuda:0"):
        rl.linear(q, rl.Quantized(q.data, q.scales.cpu(), "fp8_e4m3"))
    assert (rl.linear(q, q) == 128).all()


@pytest.mark.gpu
def test_first_call_inside_graph_capture():
    script = """
import torch, ridgeline as rl
x, graph = torch.ones(4, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    weights = [rl.quantize(x, format) for format in ("fp8_e4m3", "nvfp4")]
    results = [rl.linear(x, weight, quantize_input="fp8_e4m3") for weight in weights]
x.fill_(2)
graph.replay()
print(torch.cat(results).unique().item())
"""
    assert run_python(script) == "1024.0"


@pytest.mark.parametrize("format", FORMATS)
def test_jax(format):
    jax = pytest.importorskip("jax")
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=shape).astype(np.float32) for shape in [(2, 5, 160), (320, 160)])
    expected = layer(x, rl.quantize(weight, format), None, format)
    with jax.default_device(jax.devices("cpu")[0]):
        quantized = rl.quantize(jax.numpy.asarray(weight), format)
        got = jax.jit(layer, static_argnums=3)(x, quantized, None, format)
        mapped = jax.vmap(rl.dequantize)(got[0])
    assert isinstance(got[0], rl.Quantized)
    assert np.array_equal(mapped, expected[1])
    assert all(map(np.array_equal, got[1:], expected[1:]))
