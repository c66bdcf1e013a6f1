"""`options={"device": "webgpu"}` gives eager PyTorch's results, and keeps the work on the device."""

import copy
import gc

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_like_eager  # noqa: E402
from harness.programs import random_program  # noqa: E402
from ridgeline._compile.webgpu import transfers  # noqa: E402

pytestmark = [pytest.mark.webgpu, pytest.mark.usefixtures("webgpu", "fresh_compiler")]
nn = torch.nn


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def on_webgpu(model, **settings):
    return torch.compile(model, backend="ridgeline", options={"device": "webgpu"}, **settings)


def calls_of(model, *arguments):
    return {
        each.name: each.calls for each in rl.compile_report(model, *arguments).operations if each.in_ridgeline
    }


def relative_error(got, expected):
    return float((got.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 4e-3)], ids=str)
def test_a_diffusers_unet(dtype, bound):
    unet = (
        pytest.importorskip("diffusers")
        .UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            block_out_channels=(32, 64),
            layers_per_block=1,
            cross_attention_dim=32,
            attention_head_dim=4,
        )
        .eval()
    )
    sample, text = torch.randn(2, 4, 16, 16), torch.randn(2, 7, 32)
    compiled = on_webgpu(copy.deepcopy(unet).to(dtype))
    for timestep in torch.tensor([981, 3]):
        inputs = (sample.to(dtype), timestep, text.to(dtype))
        assert relative_error(compiled(*inputs).sample, unet(sample, timestep, text).sample) < bound
    calls = calls_of(compiled, *inputs)
    assert (calls["upload"], calls["download"]) == (3, 1)


def test_a_diffusers_vae_decoder():
    vae = (
        pytest.importorskip("diffusers")
        .AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(32, 64),
        )
        .eval()
    )
    latents, decode = torch.randn(1, 4, 8, 8), on_webgpu(vae.decode)
    assert relative_error(decode(latents).sample, vae.decode(latents).sample) < 1e-5
    calls = calls_of(decode, latents)
    assert (calls["upload"], calls["download"]) == (1, 1)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_transformers_with_changing_lengths(kind):
    transformers = pytest.importorskip("transformers")
    from harness.tiny_transformers import build, tiny_config

    model = build(transformers.AutoModel, tiny_config(kind), "sdpa")
    compiled = on_webgpu(model)
    for length in (9, 14, 20):
        tokens, mask = torch.randint(3, 96, (2, length)), torch.ones(2, length, dtype=torch.long)
        mask[0, -3:] = 0
        got, expected = (each(tokens, attention_mask=mask).last_hidden_state for each in (compiled, model))
        assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_of_views_and_writes(seed):
    function, inputs, source = random_program(seed, "cpu")
    print(source)
    assert_like_eager(on_webgpu(function, dynamic=seed % 6 == 0), function, inputs, 0)


def test_a_weight_with_a_new_last_axis_is_multiplied_on_the_device():
    frequencies = nn.Parameter(torch.rand(8), requires_grad=False)

    def angles(positions):
        return frequencies[None, :, None].expand(len(positions), -1, 1) @ positions[:, None, :]

    positions = torch.arange(9.0)[None]
    torch.testing.assert_close(on_webgpu(angles)(positions), angles(positions))


def test_what_the_device_lacks_runs_on_the_host_and_the_report_says_so():
    layer = nn.Linear(8, 8)

    def program(x, total):
        y = layer(x)
        first, second = y.chunk(2, -1)
        picked = layer(y.cumsum(0))[y[:, 0] > 0]
        total += (first * second.softmax(0) - 2).T
        return picked, y.T, torch.cat([second, x.half()], 1)

    x, totals = torch.randn(5, 8), torch.zeros(2, 4, 5)
    compiled = on_webgpu(program)
    for got, expected in zip(compiled(x, totals[0]), program(x, totals[1]), strict=True):
        torch.testing.assert_close(got, expected, check_stride=True)
    torch.testing.assert_close(totals[0], totals[1])
    reasons = {each.name: each.reason for each in rl.compile_report(compiled, x, totals[0]).operations}
    assert "no WebGPU kernel" in reasons["cumsum"]


def test_weights_are_uploaded_once_and_again_when_they_change():
    layer, x = nn.Linear(16, 8), torch.randn(4, 16)
    compiled = on_webgpu(layer)
    compiled(x)
    resident = transfers.resident_weight(layer.weight)
    compiled(x)
    assert transfers.resident_weight(layer.weight) is resident
    for change in (
        lambda: layer.weight[3, 5].add_(1),
        lambda: layer.weight.data.add_(torch.randn(8, 16)),
        lambda: layer.weight.data[2, 3].add_(1),
        lambda: layer.weight.data[6, 1::2].neg_(),
        lambda: layer.weight.data.copy_(layer.weight.data.flip(0)),
        lambda: layer.bias.detach().numpy().put(7, 5),
        lambda: setattr(layer.weight, "data", torch.randn(8, 16)),
    ):
        change()
        torch.testing.assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("index", [0, 70_001, -1])
def test_one_changed_value_of_a_large_weight_is_seen(index):
    with torch.inference_mode():
        weight = torch.zeros(200_003, dtype=torch.float16)
        transfers.resident_weight(weight)
        weight[index] = 1
    torch.testing.assert_close(transfers.download(transfers.resident_weight(weight)), weight)


def test_frozen_weights_follow_the_changes_that_pytorch_tracks():
    layer, x = nn.Linear(16, 8), torch.randn(4, 16)
    compiled = torch.compile(layer, backend="ridgeline", options={"device": "webgpu", "freeze": True})
    compiled(x)
    layer.weight[3, 5].add_(1)
    torch.testing.assert_close(compiled(x), layer(x))


def test_a_freed_model_frees_its_weights_on_the_device():
    weight = torch.randn(8, 8)
    transfers.resident_weight(weight)
    key = id(weight)
    del weight
    gc.collect()
    assert key not in transfers._residents


def test_an_unknown_device_is_refused():
    with pytest.raises(Exception, match="option device is 'metal', but must be 'webgpu' or None"):
        torch.compile(nn.Linear(2, 2), backend="ridgeline", options={"device": "metal"})(torch.ones(2))
