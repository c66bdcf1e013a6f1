"""The patterns of diffusion transformers and video VAEs, and what they must leave alone."""

import pytest

torch = pytest.importorskip("torch")

from harness.compiled import check, normal  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROWS, WEIGHT, BY_IMAGE = (2, 64, 16), (16, 16), (2, 1, 16)
VIDEO, FILTERS, GAMMA = (1, 16, 3, 4, 6), (16, 16, 3, 3, 3), (16, 1, 1, 1)
HEADS, TABLE = (2, 6, 2, 16), (1, 6, 1, 16)


def modulated(x, scale, shift):
    return F.layer_norm(x, (16,)) * (1 + scale) + shift


def causal(x, weight, cache=None):
    x = x if cache is None else torch.cat([cache, x], 2)
    return F.conv3d(F.pad(x, (1, 1, 1, 1, 2 if cache is None else 1, 0)), weight)


def channel_norm(x, gamma, scale=4.0):
    return F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * scale * gamma + 0.0)


def cached(x, gamma, weight, cache):
    x = channel_norm(x, gamma)
    return x[:, :, -1:].sum(), causal(x, weight, cache.contiguous(memory_format=torch.channels_last_3d))


def turn_pairs(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-second, first], -1).flatten(-2) * sin


def turn_by_writing(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    out, cos, sin = torch.empty_like(x), cos[..., 0::2], sin[..., 1::2]
    out[..., 0::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


def turn_as_complex(x, cos, sin):
    turns = torch.complex(cos[..., :8].float(), sin[..., :8].float())
    return (
        torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns)
        .flatten(-2)
        .to(x.dtype)
    )


def two_streams(x, cos, sin, first, second):
    joined = torch.cat(
        [F.rms_norm(x[:, :2], (16,), first, 1e-6), F.rms_norm(x[:, 2:], (16,), second, 1e-6)], 1
    )
    return turn_pairs(joined, cos, sin)


def depends_on_a_part(x, weight):
    first = F.linear(x, weight)
    return torch.cat([first, F.linear(first, weight)], -1)


def attention_beside_mlp(x, weight):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    return F.linear(torch.cat([attended, F.gelu(F.linear(x, weight))], -1), weight.repeat(1, 2))


TAKEN = {
    "modulation": (modulated, [ROWS, BY_IMAGE, BY_IMAGE], {"LAYER_NORM": 1}),
    "modulation in float32": (
        lambda x, s, b: modulated(x.float(), s, b).to(x.dtype),
        [ROWS, BY_IMAGE, BY_IMAGE],
        {"LAYER_NORM": 1},
    ),
    "gated residual": (lambda x, w, gate: x + gate * F.linear(x, w), [ROWS, WEIGHT, BY_IMAGE], {"LINEAR": 1}),
    "LayerScale": (lambda x, w, gamma: F.linear(x, w, gamma) * gamma, [ROWS, WEIGHT, (16,)], {"LINEAR": 1}),
    "causal convolution": (lambda x, w: x + causal(x, w), [VIDEO, FILTERS], {"CONV3D": 1}),
    "channel norm": (channel_norm, [VIDEO, GAMMA], {"RMS_NORM": 1}),
    "two streams": (
        lambda x, w: torch.cat([F.linear(x, w), F.linear(x[:, :8], w)], 1),
        [ROWS, WEIGHT],
        {"LINEAR": 2},
    ),
    "attention beside an MLP": (
        attention_beside_mlp,
        [ROWS, WEIGHT],
        {"ATTENTION": 1, "LINEAR": 2, "repeat": 1},
    ),
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken(device, name):
    function, shapes, expected = TAKEN[name]
    assert check(function, *normal(device, *shapes)) == expected


def in_float32(x, weight, gate):
    return (x.float() + F.linear(x, weight) * gate.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("function", "shapes", "absent"),
    [
        (in_float32, [ROWS, WEIGHT, BY_IMAGE], ("mul", "add")),
        (cached, [VIDEO, GAMMA, FILTERS, (1, 16, 1, 4, 6)], ("cat", "pad", "normalize")),
        (lambda x, gamma: channel_norm(x, gamma, 1.0), [VIDEO, GAMMA], ("normalize",)),
        (lambda x: F.normalize(x, dim=1, eps=5.0) * 3, [VIDEO], ("normalize",)),
    ],
)
def test_in_16_bits(device, function, shapes, absent):
    calls = check(function, *(array.half() for array in normal(device, *shapes)))
    assert not set(absent) & set(calls)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (depends_on_a_part, [ROWS, WEIGHT]),
        (lambda x, w: F.linear(x, w) * x, [ROWS, WEIGHT]),
        (lambda x, w, gate: (F.linear(x, w) * gate + x).relu(), [ROWS, WEIGHT, BY_IMAGE]),
        (lambda x, w, gate: F.linear(F.linear(x, w) * gate, w) * gate + w[0], [ROWS, WEIGHT, (16,)]),
        (lambda x, w, gate: F.linear(x[:1], w) * gate, [ROWS, WEIGHT, BY_IMAGE]),
        (lambda x, s, b: (F.layer_norm(x, (16,)) + b) * s, [ROWS, BY_IMAGE, BY_IMAGE]),
        (lambda x, s: F.layer_norm(x, (16,), s[0, 0], s[1, 0]) * (1 + s), [ROWS, BY_IMAGE]),
        (lambda x, w: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0), value=1.0), w), [VIDEO, FILTERS]),
        (lambda x, w: F.conv3d(F.pad(x, (-1, 0, 1, 1, 2, 0)), w, padding=1), [VIDEO, FILTERS]),
        (lambda x: F.normalize(x, dim=2), [VIDEO]),
        (lambda x, w: F.linear(torch.cat([x[:, 8:], x[:, :8]], 1), w), [ROWS, WEIGHT]),
        (lambda x, w: (y := F.linear(x, w), torch.cat([y, F.linear(x, w.T)], 1)), [ROWS, WEIGHT]),
    ],
)
@pytest.mark.parametrize("freeze", [False, True])
def test_near_misses_give_eager_s_result(device, function, shapes, freeze):
    check(function, *normal(device, *shapes), freeze=freeze)


@pytest.mark.parametrize("function", [turn_pairs, turn_by_writing, turn_as_complex, two_streams])
@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary(device, function, dynamic):
    shapes = [HEADS, TABLE, TABLE, *[(16,)] * 2 * (function is two_streams)]
    calls = check(function, *normal(device, *shapes), dynamic=dynamic)
    # On the CPU, and for a head of unknown size, the rotation is left to Inductor.
    if device != "cpu" and not dynamic:
        assert calls["ROPE"] == (2 if function is two_streams else 1)
        assert not {"cat", "RMS_NORM"} & set(calls)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_concatenation_in_inductor_s_graph(device, dynamic):
    def block(x, weight):
        return attention_beside_mlp(x.sin().cumsum(1).tanh(), weight).cos().softmax(1)

    assert "cat" not in check(block, *normal(device, ROWS, WEIGHT), inductor=True, dynamic=dynamic)
