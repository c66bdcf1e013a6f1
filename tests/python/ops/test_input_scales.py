"""`quantize_input` with one scale a token, or a static one, gives what `quantize` and a plain call give."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

FP8 = "fp8_e4m3"


def normal(device, *shape):
    return torch.randn(shape, dtype=torch.float16, device=device)


def settings_for(kind, device):
    """The keywords of a layer, and those of `quantize`."""
    if kind == "static":
        scale = torch.tensor(0.011, device=device)
        return {"input_scale": scale}, {"scale": scale}
    block = (1, -1) if kind == "token" else (-1, -1)
    return {"input_block": block}, {"block": block}


@pytest.mark.parametrize("kind", ["token", "tensor", "static"])
def test_linear_and_grouped_linear(device, kind):
    x, weights = normal(device, 9, 256), rl.quantize(normal(device, 2, 48, 256), FP8, block=(1, -1))
    offsets = torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    of_layer, of_quantize = settings_for(kind, device)
    quantized = rl.quantize(x, FP8, **of_quantize)
    for layer, arguments in ((rl.linear, (weights[0],)), (rl.grouped_linear, (weights, offsets))):
        expected = layer(quantized, *arguments, out_dtype=torch.float16)
        got = layer(x, *arguments, quantize_input=FP8, **of_layer)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["token", "tensor", "static"])
def test_moe(device, kind):
    x = normal(device, 6, 128)
    first = rl.quantize(normal(device, 3, 128, 128) / 8, FP8, block=(1, -1))
    second = rl.quantize(normal(device, 3, 128, 64) / 8, FP8, block=(1, -1))
    ids = torch.tensor([[2], [2], [-1], [2], [2], [2]], dtype=torch.int32, device=device)
    of_layer, of_quantize = settings_for(kind, device)
    if kind == "static":
        of_layer["hidden_scale"] = of_layer["input_scale"]
    got = rl.moe(x, first, second, ids, torch.ones(6, 1, device=device), quantize_input=FP8, **of_layer)

    hidden = rl.linear(rl.quantize(x, FP8, **of_quantize), first[2], activation="swiglu", out_dtype="float32")
    hidden[2] = 0
    expected = rl.linear(rl.quantize(hidden, FP8, **of_quantize), second[2], out_dtype="float16")
    assert got.dtype == torch.float16
    assert (got - expected).float().norm() <= 0.004 * expected.float().norm()


def test_it_compiles():
    x, weight, scale = torch.randn(4, 64), rl.quantize(torch.randn(8, 64), "int4"), torch.tensor([0.02])

    def layer(x, weight, scale):
        return rl.linear(x, weight, quantize_input=FP8, input_scale=scale)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight, scale), layer(x, weight, scale))


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"input_block": (1, -1)}, "linear: input_block or input_scale is given, but quantize_input is not"),
        ({"quantize_input": FP8, "input_scale": torch.ones(2)}, r"scale has shape \[2\], but must have one"),
        ({"quantize_input": "mxfp4", "input_scale": torch.ones(1)}, "only FP8 takes a static scale"),
        ({"quantize_input": FP8, "input_scale": torch.ones(1), "input_block": (1, -1)}, "the block must be"),
        ({"quantize_input": "int8"}, "quantize_input is 'int8'"),
        ({"quantize_input": "int8", "input_block": (1, -1)}, "quantize_input is 'int8'"),
    ],
)
def test_bad_input(keywords, text):
    with pytest.raises(ValueError, match=text):
        rl.linear(torch.ones(2, 32), torch.ones(4, 32), **keywords)
