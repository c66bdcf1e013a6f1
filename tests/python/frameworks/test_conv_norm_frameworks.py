"""Convolution and norms beside PyTorch's, and under the frameworks' machinery."""

import numpy as np
import pytest

import ridgeline as rl
from harness.conv import drawn_case

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-3)])
def test_a_sweep_against_pytorch(device, dtype, tolerance):
    for case in map(drawn_case, range(100, 300)):
        shapes = (
            (case.images, case.channels, *case.size),
            (case.filters, case.channels // case.groups, *case.taps),
        )
        x, weight, bias = normal("cpu", *shapes, (case.filters,), dtype=dtype)
        weight *= weight[0].numel() ** -0.5
        x = last(x) if case.layout == "channels-last" else x
        settings = (case.stride, case.padding, case.dilation, case.groups)
        upsampled = F.interpolate(x.double(), scale_factor=case.upsample)
        expected = F.conv2d(upsampled, weight.double(), bias.double(), *settings)
        got = rl.conv2d(*(array.to(device) for array in (x, weight, bias)), *settings, upsample=case.upsample)
        torch.testing.assert_close(
            got.cpu().double(), expected, atol=tolerance, rtol=tolerance, msg=str(case)
        )


def test_one_image_and_other_spellings(device):
    x, weight = normal(device, (4, 9, 9), (6, 4, 3, 3))
    got = rl.conv2d(x, weight, stride=[2], padding="valid", dilation=np.int64(2))
    torch.testing.assert_close(got.cpu(), F.conv2d(x.cpu(), weight.cpu(), stride=2, dilation=2))


def test_norms_match_pytorch_s_with_their_defaults(device):
    (x,) = normal(device, (2, 8, 5, 16))
    x *= 1e-3
    torch.testing.assert_close(rl.group_norm(x, 4), F.group_norm(x, 4))
    torch.testing.assert_close(rl.layer_norm(x), F.layer_norm(x, (16,)))
    torch.testing.assert_close(rl.rms_norm(x), F.rms_norm(x, (16,)))


def test_results_are_channels_last_if_an_input_is(device):
    for place in (device, "meta", device):
        x, weight = normal(place, (2, 8, 5, 6), (4, 8, 3, 3))
        assert rl.conv2d(x, weight).is_contiguous()
        assert rl.group_norm(x, 2).is_contiguous()
        for result in (rl.conv2d(last(x), weight), rl.conv2d(x, last(weight)), rl.group_norm(last(x), 2)):
            assert result.stride() == last(result).stride() != result.contiguous().stride()


def block(x, weight, bias, factors):
    hidden = rl.group_norm(x, 4, factors, bias, activation="silu")
    hidden = rl.conv2d(hidden, weight, bias, padding="same", residual=x)
    rows = rl.conv2d(hidden, weight, None, 2, (1, 0), upsample=2).flatten(2).mT
    quantized, total = rl.rms_norm(
        rl.layer_norm(rows, factors), factors, residual=rows, out_format="fp8_e4m3"
    )
    return hidden, total, rl.dequantize(quantized)


@pytest.mark.parametrize("prepared", [False, True])
def test_compiled_with_changing_sizes(device, prepared):
    weight, *vectors = normal(device, (16, 16, 3, 3), (16,), (16,))
    weight = rl.prepare(weight, rl.conv2d) if prepared else weight
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for side in (16, 21):
        x = last(normal(device, (2, 16, side, side))[0])
        for got, expected in zip(compiled(x, weight, *vectors), block(x, weight, *vectors), strict=True):
            assert got.equal(expected)
            assert got.stride() == expected.stride()


@pytest.mark.parametrize("format", [None, "fp8_e4m3"])
def test_out_beside_a_second_result_when_compiled(format):
    x, residual = normal("cpu", (3, 256), (256,))
    expected, total = rl.rms_norm(x, residual=residual, out_format=format)
    out = rl.rms_norm(x, out_format=format)
    call = torch.compile(
        lambda: rl.rms_norm(x, residual=residual, out=out, out_format=format)[1], backend="aot_eager"
    )
    assert call().equal(total)
    assert rl.dequantize(out).equal(rl.dequantize(expected)) if format else out.equal(expected)


def test_autocast_rounds_a_convolution_s_operands(device):
    x, weight = normal(device, (1, 16, 16, 16), (16, 16, 3, 3))
    prepared = rl.prepare(weight, rl.conv2d)
    with torch.autocast(device, torch.bfloat16):
        got = rl.conv2d(x, prepared, padding=1)
        assert rl.layer_norm(x).dtype == torch.float32
    assert got.equal(rl.conv2d(x.bfloat16(), weight.bfloat16(), padding=1))


def test_there_is_no_gradient():
    x, weight = normal("cpu", (1, 16, 5, 5), (16, 16, 3, 3))
    weight.requires_grad_()
    for result in (rl.conv2d(x, weight), rl.layer_norm(weight)):
        with pytest.raises(RuntimeError, match="has no gradient"):
            result.sum().backward()


@pytest.mark.gpu
def test_a_graph_replays_with_new_values():
    x, weight, *vectors = normal("cuda", (2, 64, 48, 48), (64, 64, 3, 3), (64,), (64,), dtype=torch.float16)
    arguments = (last(x), weight / 24, *vectors)
    block(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = block(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert all(got.equal(expected) for got, expected in zip(results, block(*arguments), strict=True))


def test_jax_under_jit():
    jax = pytest.importorskip("jax")
    arrays = [array.numpy() for array in normal("cpu", (2, 16, 16, 16), (16, 16, 3, 3), (16,), (16,))]

    def numpy_block(x, weight, bias, factors):
        hidden = rl.conv2d(rl.group_norm(x, 4, factors, bias), weight, bias, padding=1)
        quantized, total = rl.rms_norm(rl.layer_norm(hidden), residual=x, out_format="fp8_e4m3")
        return total, rl.dequantize(quantized)

    x, weight, *vectors = (jax.device_put(array, jax.devices("cpu")[0]) for array in arrays)
    results = jax.jit(numpy_block)(x, rl.prepare(weight, rl.conv2d), *vectors)
    assert all(np.array_equal(*pair) for pair in zip(results, numpy_block(*arrays), strict=True))
