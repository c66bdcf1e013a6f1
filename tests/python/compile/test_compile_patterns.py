"""Each pattern of the `torch.compile` back end, and what it must leave alone."""

import math

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, calls_in, check, compiled, dtype_on, normal  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROWS, WEIGHT, BIAS = (2, 5, 16), (16, 16), (16,)
IMAGES, FILTERS = (2, 16, 6, 6), (16, 16, 3, 3)
HEADS = (2, 2, 5, 16)


def conv(x, weight, bias=None):
    return F.conv2d(x, weight, bias, padding=1)


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rms_norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def repeat_heads(k):
    batch, heads, keys, size = k.shape
    return k[:, :, None].expand(batch, heads, 3, keys, size).reshape(batch, 3 * heads, keys, size)


def gated(x, weight, activation, order):
    gate, up = F.linear(x, weight).chunk(2, -1)[::order]
    return up * activation(gate)


def as_images(rows):
    return rows.reshape(2, 6, 6, 16).permute(0, 3, 1, 2).contiguous()


def in_place(x, weight):
    y = F.linear(x, weight)
    F.relu(y, inplace=True)
    y += x
    return y


def used_twice(x, weight):
    y = F.linear(x, weight)
    return F.relu(y), y


def skip_connection(x, filters, weight):
    skip = conv(x, filters)
    rows = conv(F.group_norm(skip, 2), filters).permute(0, 2, 3, 1).reshape(2, 36, 16)
    return conv(torch.cat([as_images(F.linear(rows, weight)) + skip, skip], 1), filters.repeat(1, 2, 1, 1))


def joined_and_then_written(x, filters):
    first, second = conv(x, filters), conv(x.relu(), filters)
    both = torch.cat([first, second], 1)
    both[:, 3] = 0
    return both, first + second


def siblings(x, first, second, third):
    return F.linear(x, first).sin() + F.linear(x, second).relu().cos(), F.linear(x, third).tanh()


PATTERNS = {
    "skip connection": (
        skip_connection,
        [IMAGES, FILTERS, WEIGHT],
        {"CONV2D": 3, "GROUP_NORM": 1, "LINEAR": 1, "repeat": 1},
    ),
    "concatenation that is written": (
        joined_and_then_written,
        [IMAGES, FILTERS],
        {"CONV2D": 2, "relu": 1, "setitem": 1, "add": 1},
    ),
    "siblings": (
        siblings,
        [ROWS, WEIGHT, WEIGHT, (40, 16)],
        {"LINEAR": 3, "sin": 1, "cos": 1, "tanh": 1, "add": 1},
    ),
    "linear": (F.linear, [ROWS, WEIGHT, BIAS], {"LINEAR": 1}),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), [(5, 16), WEIGHT, BIAS], {"LINEAR": 1}),
    "matmul": (lambda x, w: (x @ w.T).relu(), [ROWS, WEIGHT], {"LINEAR": 1}),
    "batched matmul": (lambda x, y: x @ y.mT, [ROWS, ROWS], {"MATMUL": 1}),
    "convolution": (
        lambda x, w: F.conv2d(x, w, None, 2, (1, 0), 1, 2),
        [IMAGES, (8, 8, 3, 3)],
        {"CONV2D": 1},
    ),
    "layer norm": (lambda x, w: F.layer_norm(x, (16,), w, eps=0.1), [ROWS, BIAS], {"LAYER_NORM": 1}),
    "rms norm": (lambda x, w: F.rms_norm(x, (16,), w, 0.1), [ROWS, BIAS], {"RMS_NORM": 1}),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 4, w, w)), [IMAGES, BIAS], {"GROUP_NORM": 1}),
    "attention": (
        lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.1),
        [HEADS],
        {"ATTENTION": 1},
    ),
    "identities": (
        lambda x, w: F.gelu(F.dropout(F.linear(x, w).to(x.dtype), 0.5, False) / 1.0),
        [ROWS, WEIGHT],
        {"LINEAR": 1},
    ),
    "repeated activation": (lambda x: F.silu(x).sin() * F.silu(x), [ROWS], {"silu": 1, "sin": 1, "mul": 1}),
    "spelt-out silu": (lambda x, w: (y := F.linear(x, w)) * y.sigmoid(), [ROWS, WEIGHT], {"LINEAR": 1}),
    "spelt-out gelu": (lambda x, w: tanh_gelu(F.linear(x, w).view(10, 16)), [ROWS, WEIGHT], {"LINEAR": 1}),
    "spelt-out rms norm": (rms_norm, [ROWS, BIAS], {"RMS_NORM": 1}),
    "attention by einsum": (
        lambda q: torch.einsum("bhlt,bhtv->bhlv", [torch.einsum("bhlk, bhtk -> bhlt", q, q).softmax(-1), q]),
        [HEADS],
        {"ATTENTION": 1},
    ),
    "einsums that are no matmuls": (
        lambda x: torch.einsum("ik,ik->ik", x, x) + torch.einsum("ik,kj->ij", x[:, :1], x),
        [(5, 5)],
        {"einsum": 2, "add": 1},
    ),
    "spelt-out attention": (
        lambda q, mask: (q @ q.transpose(-2, -1) / 4 + mask).softmax(-1) @ q,
        [HEADS, (5, 5)],
        {"ATTENTION": 1},
    ),
    "swiglu": (lambda x, w: gated(x, w, F.silu, 1), [ROWS, (32, 16)], {"LINEAR": 1}),
    "geglu": (lambda x, w: gated(x, w, F.gelu, -1) + x, [ROWS, (32, 16)], {"LINEAR": 1}),
    "residual": (lambda x, w: x + F.silu(conv(x, w)), [IMAGES, FILTERS], {"CONV2D": 1}),
    "residual of the later": (
        lambda x, w, v: conv(x, w) + conv(x, v),
        [IMAGES, FILTERS, FILTERS],
        {"CONV2D": 2},
    ),
    "residual behind views": (
        lambda x, w, r: as_images(F.linear(x, w)) + r,
        [(2, 36, 16), WEIGHT, IMAGES],
        {"LINEAR": 1},
    ),
    "bias of each image": (
        lambda x, w, b, t, v: F.silu(conv(x, w, b) + F.linear(t, v)[:, :, None, None]),
        [IMAGES, FILTERS, BIAS, (2, 16), WEIGHT],
        {"LINEAR": 1, "CONV2D": 1},
    ),
    "upsampling": (
        lambda x, w: conv(F.interpolate(x, scale_factor=2.0), w),
        [IMAGES, FILTERS],
        {"CONV2D": 1},
    ),
    "mlp": (
        lambda x, w, b, v: F.linear(F.gelu(F.linear(x, w, b)), v) + x,
        [ROWS, (40, 16), (40,), (16, 40)],
        {"MLP": 1},
    ),
    "relu after residual": (lambda x, w: F.relu(F.linear(x, w) + x), [ROWS, WEIGHT], {"LINEAR": 1}),
    "residual block": (lambda x, w: (conv(x, w) + x).relu_(), [IMAGES, FILTERS], {"CONV2D": 1}),
    "rows that do not flatten": (
        lambda x, w, b: F.gelu(F.linear(x.transpose(0, 1), w, b)),
        [ROWS, WEIGHT, BIAS],
        {"LINEAR": 1},
    ),
    "matrix and vector": (lambda w, x: w @ x, [WEIGHT, BIAS], {"LINEAR": 1}),
    "scaled batched matmul": (
        lambda x, c: torch.baddbmm(c, x, x.mT, beta=0.5, alpha=0.25),
        [ROWS, (5, 5)],
        {"ADDMM": 1},
    ),
    "gate by slices": (
        lambda x, w: F.silu((y := F.linear(x, w))[..., :16]) * y[..., 16:],
        [ROWS, (32, 16)],
        {"LINEAR": 1},
    ),
    "rms norm without a weight": (lambda x: F.rms_norm(x, (16,), eps=0.1), [ROWS], {"RMS_NORM": 1}),
    "additive mask": (
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        [HEADS, (5, 5)],
        {"ATTENTION": 1},
    ),
    "causal mask": (
        lambda q: F.scaled_dot_product_attention(q, q, q, torch.ones(5, 5, device=q.device).tril() > 0),
        [HEADS],
        {"ATTENTION": 1},
    ),
    "mask that hides nothing": (
        lambda q: F.scaled_dot_product_attention(q, q, q, torch.zeros(5, 5, dtype=q.dtype, device=q.device)),
        [HEADS],
        {"ATTENTION": 1},
    ),
    "repeated key heads": (
        lambda q, k, v: F.scaled_dot_product_attention(q, repeat_heads(k), v.repeat_interleave(3, 1)),
        [(2, 6, 5, 16), HEADS, HEADS],
        {"ATTENTION": 1},
    ),
    "repeated key heads, spelt out": (
        lambda q, k: (
            (q @ repeat_heads(k).mT * 0.25).softmax(-1, dtype=torch.float32).to(q.dtype) @ repeat_heads(k)
        ),
        [(2, 6, 5, 16), HEADS],
        {"ATTENTION": 1},
    ),
    "values of another size": (
        lambda q: F.scaled_dot_product_attention(q, q, q[..., :5], is_causal=True),
        [ROWS],
        {"ATTENTION": 1},
    ),
    "a row that a filled mask hides": (
        lambda q, mask: (q @ q.mT).masked_fill(mask[:, :1] > 0, -math.inf).softmax(-1) @ q,
        [HEADS, (5, 5)],
        {"ATTENTION": 1, "gt": 1, "logical_not": 1},
    ),
    "upsampling to a size": (
        lambda x, w: conv(F.interpolate(x.float(), (12, 12), mode="nearest-exact").to(x.dtype), w),
        [IMAGES, FILTERS],
        {"CONV2D": 1},
    ),
    "in place": (in_place, [ROWS, WEIGHT], {"LINEAR": 1}),
}

LEFT_ALONE = {
    "result used twice": (used_twice, [ROWS, WEIGHT], {"LINEAR": 1, "relu": 1}),
    "other activation after residual": (
        lambda x, w: F.silu(F.linear(x, w) + x),
        [ROWS, WEIGHT],
        {"LINEAR": 1, "silu": 1},
    ),
    "scaled residual": (
        lambda x, w: torch.add(F.linear(x, w), x, alpha=2),
        [ROWS, WEIGHT],
        {"LINEAR": 1, "add": 1},
    ),
    "larger residual": (lambda x, w: F.linear(x[0], w) + x, [ROWS, WEIGHT], {"LINEAR": 1, "add": 1}),
    "wider residual": (
        lambda x, w, r: F.linear(x, w) + r.double(),
        [ROWS, WEIGHT, BIAS],
        {"LINEAR": 1, "add": 1, "double": 1},
    ),
    "sum with itself": (lambda x, w: (y := F.linear(x, w)) + y, [ROWS, WEIGHT], {"LINEAR": 1, "add": 1}),
    "gate without a kernel": (
        lambda x, w: gated(x, w, F.relu, 1),
        [ROWS, (32, 16)],
        {"LINEAR": 1, "relu": 1, "mul": 1},
    ),
    "bilinear upsampling": (
        lambda x, w: conv(F.interpolate(x, scale_factor=2.0, mode="bilinear"), w),
        [IMAGES, FILTERS],
        {"CONV2D": 1, "interpolate": 1},
    ),
    "concatenation of a part with itself": (
        lambda x, w: torch.cat([conv(x, w)] * 2, 1),
        [IMAGES, FILTERS],
        {"CONV2D": 1, "cat": 1},
    ),
    "concatenation of columns that are no channels": (
        lambda x, w: torch.cat([conv(x, w), F.linear(x.reshape(72, 16), w[:, :, 0, 0]).reshape(IMAGES)], 1),
        [IMAGES, FILTERS],
        {"CONV2D": 1, "LINEAR": 1, "cat": 1},
    ),
    "tiled key heads": (
        lambda q, k: F.scaled_dot_product_attention(
            q, *[k[:, None].expand(2, 3, 2, 5, 16).flatten(1, 2)] * 2
        ),
        [(2, 6, 5, 16), HEADS],
        {"ATTENTION": 1},
    ),
    "attention whose weights are returned": (
        lambda q: ((weights := (q @ q.mT).softmax(-1)) @ q, weights),
        [HEADS],
        {"matmul": 2, "softmax": 1},
    ),
    "boolean term of the scores": (
        lambda q, mask: (q @ q.mT / 4 + (mask > 0)).softmax(-1) @ q,
        [HEADS, (5, 5)],
        {"matmul": 2, "softmax": 1, "truediv": 1, "add": 1, "gt": 1},
    ),
    "norm of two axes": (lambda x: F.layer_norm(x, (5, 16)), [ROWS], {"layer_norm": 1}),
    "softmax of another axis": (lambda q: (q @ q.mT).softmax(-2) @ q, [HEADS], {"MATMUL": 2, "softmax": 1}),
    "float64": (lambda x, w: F.linear(x.double(), w.double()), [ROWS, WEIGHT], {"linear": 1, "double": 2}),
}


@pytest.mark.parametrize("name", [*PATTERNS, *LEFT_ALONE])
def test_pattern(device, name):
    function, shapes, expected = (PATTERNS | LEFT_ALONE)[name]
    assert check(lambda *arrays: function(*arrays), *normal(device, *shapes)) == expected


# These patterns match only where all sizes are static.
STATIC = (
    "skip connection",
    "concatenation that is written",
    "causal mask",
    "mask that hides nothing",
    "values of another size",
    "upsampling to a size",
)


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_with_symbolic_sizes(device, name):
    function, shapes, expected = PATTERNS[name]
    calls = check(lambda *arrays: function(*arrays), *normal(device, *shapes), dynamic=True)
    assert name in STATIC or calls == expected


@pytest.mark.parametrize("keys", [5, 24])
@pytest.mark.parametrize("queries", [1, 24])
@pytest.mark.parametrize("mask", ["given", "constant"])
def test_a_cache_of_repeated_heads_is_never_copied(device, mask, queries, keys):
    def function(q, k, v, given):
        constant = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(1)
        return F.scaled_dot_product_attention(
            q, repeat_heads(k), repeat_heads(v), given if mask == "given" else constant
        )

    inputs = (
        *normal(device, (2, 6, queries, 16), *[(2, 2, keys, 16)] * 2),
        torch.rand(queries, keys, device=device) > 0.2,
    )
    calls = check(function, *inputs)
    assert "reshape" not in calls
    assert "ATTENTION" in calls or (device, keys) == ("cuda", 24)


def test_a_row_of_the_least_value_gives_the_mean(device):
    q, mask = (
        normal(device, (2, 2, 64, 64))[0].bfloat16(),
        torch.zeros(64, 64, device=device, dtype=torch.bfloat16),
    )
    mask[3] = torch.finfo(torch.bfloat16).min
    assert check(lambda q, mask: (q @ q.mT / 8 + mask).softmax(-1) @ q, q, mask) == {"ATTENTION": 1}


@pytest.mark.parametrize(
    ("hidden", "expected"), [(64, {"MATMUL": 1, "LINEAR": 2}), (4, {"MLP": 1})], ids=["wide", "low rank"]
)
def test_layers_with_nothing_between_them(device, monkeypatch, hidden, expected):
    monkeypatch.setattr("ridgeline._compile.fusion._LEAST_MULTIPLY_ADDS_TO_COMPOSE", 0)
    inputs = normal(device, (2, 200, 16), (hidden, 16), (hidden,), (16, hidden), BIAS)
    inputs = [each.bfloat16() for each in inputs] if device == "cuda" else inputs
    assert check(lambda x, w, b, v, c: F.linear(F.linear(x, w, b), v, c) + x, *inputs) == expected


def test_groups_of_rows(device):
    def experts(x, gate_and_up, down, ends):
        gate, up = torch._grouped_mm(x, gate_and_up.mT, ends).chunk(2, -1)
        return torch._grouped_mm(F.silu(gate) * up, down.mT, ends)

    x, *weights = (each.bfloat16() for each in normal(device, (24, 16), (3, 32, 16), (3, 16, 16)))
    ends = torch.tensor([7, 7, 24], dtype=torch.int32, device=device)
    assert check(experts, x, *weights, ends)["GROUPED_LINEAR"] == 2


@pytest.mark.parametrize(("x_scales", "weight_scales"), [((), ()), ((16, 1), (1, 32))])
def test_scaled_gemms(device, x_scales, weight_scales):
    x, weight = (each.to(torch.float8_e4m3fn) for each in normal(device, (16, 64), (32, 64)))
    scales = [torch.rand(shape, device=device) + 0.5 for shape in (x_scales, weight_scales)]
    bias = torch.randn(32, device=device, dtype=torch.bfloat16)
    ours = compiled(lambda *given: torch._scaled_mm(*given, out_dtype=torch.bfloat16).relu())
    inputs = (x, weight.T, *scales, bias)
    assert_close(
        ours(*inputs), ((x.float() * scales[0]) @ (weight.T.float() * scales[1]) + bias).relu().bfloat16()
    )
    assert calls_in(rl.compile_report(ours, *inputs)) == {"LINEAR": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("weight_block_rows", [1, 128])
def test_gemms_scaled_in_blocks(weight_block_rows):
    """PyTorch has block scales only on a GPU, and wants them in cuBLAS's layouts."""
    x, weight = (torch.randn(rows, 512, device="cuda").to(torch.float8_e4m3fn) for rows in (128, 256))
    x_scales = (torch.rand(4, 128, device="cuda") + 0.5).T
    weight_scales = torch.rand(4, 256 // weight_block_rows, device="cuda") + 0.5
    if weight_block_rows > 1:
        weight_scales = weight_scales.T.contiguous().T
    real_x = x.float() * x_scales.repeat_interleave(128, 1)
    real_weight = weight.T.float() * weight_scales.repeat_interleave(128, 0).repeat_interleave(
        weight_block_rows, 1
    )
    ours = compiled(lambda *given: torch._scaled_mm(*given, out_dtype=torch.bfloat16))
    inputs = (x, weight.T, x_scales, weight_scales)
    assert_close(ours(*inputs), (real_x @ real_weight).bfloat16())
    assert calls_in(rl.compile_report(ours, *inputs)) == {"LINEAR": 1}


def test_an_rms_norm_that_is_rounded_after_its_weight(device):
    x, weight = (array.bfloat16() for array in normal(device, ROWS, BIAS))
    calls = check(lambda x, w: rms_norm(x.float(), 1 + w.float()).type_as(x), x, weight)
    assert calls == {"RMS_NORM": 1}


class Block(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **dict(self.layers.items()))


def trained_batch_norm():
    norm = nn.BatchNorm2d(16)
    for statistic in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        nn.init.uniform_(statistic, 0.5, 2)
    return norm


FROZEN = {
    "batch norm": (
        lambda: nn.Sequential(nn.Conv2d(16, 16, 3), trained_batch_norm(), nn.ReLU(inplace=True)),
        IMAGES,
        {"CONV2D": 1, "factors of batch_norm": 2},
        {"CONV2D": 1},
    ),
    "siblings": (
        lambda: Block(
            lambda x, q, k, v: torch.cat([q(x), k(x), v(x)], -1),
            q=nn.Linear(16, 16),
            k=nn.Linear(16, 8, False),
            v=nn.Linear(16, 8),
        ),
        ROWS,
        {"LINEAR": 3},
        {"LINEAR": 1, "cat": 1},
    ),
    "separate gate": (
        lambda: Block(
            lambda x, gate, up, down: down(F.silu(gate(x)) * up(x)),
            gate=nn.Linear(16, 24),
            up=nn.Linear(16, 24),
            down=nn.Linear(24, 16),
        ),
        ROWS,
        {"LINEAR": 3, "mul": 1},
        {"MLP": 1},
    ),
    "constant residual": (
        lambda: Block(
            lambda x, a, b: torch.cat([a(x) + b.bias, b(x)]), a=nn.Linear(16, 8), b=nn.Linear(16, 8)
        ),
        ROWS,
        {"LINEAR": 2},
        {"LINEAR": 1, "cat": 1},
    ),
}


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_pattern(device, name):
    build, shape, live, frozen = FROZEN[name]
    model = build().to(device, dtype_on(device)).eval()
    assert check(model, *normal(device, shape)) == live
    assert check(model, *normal(device, shape), freeze=True) == frozen


@pytest.mark.parametrize("windows", [(), (3,)])
@torch.no_grad()
def test_spelt_out_attention_merges_its_heads_without_a_copy(device, windows):
    def attend(x):
        q, k, v = (each.transpose(1, -2) for each in x.unbind(-3))
        return (((q * 0.25) @ k.mT).softmax(-1) @ v).transpose(1, -2).flatten(-2)

    (x,) = normal(device, (2, 5, *windows, 3, 2, 16))
    ours = compiled(attend)
    assert_close(ours(x), attend(x))
    names = [operation.name for operation in rl.compile_report(ours, x).operations]
    assert "attention" in names
    assert not any(name.startswith("copy") for name in names)
