"""The patterns of language models: rotary embedding, routers and activations. Near misses must stay."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, calls_in, check, compiled, normal  # noqa: E402
from ridgeline._compile import kernels  # noqa: E402
from ridgeline._compile.tracing import traced_with_weights  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def swap_halves(x, cut=8, sign=-1):
    return torch.cat((-x[..., cut:] if sign < 0 else x[..., cut:], x[..., :cut]), -1)


def swap_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def by_pairs(first, second, cos, sin):
    return first * cos - second * sin, second * cos + first * sin


def normalised(x, weight):
    return weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def partly(x, c, s, _):
    start = x[..., :8]
    return torch.cat((start * c[:, :8] + swap_halves(start, 4) * s[:, :8], x[..., 8:]), -1)


def after_norm(x, c, s, w):
    x = normalised(x.transpose(1, 2), w).transpose(1, 2)
    return x * c + swap_halves(x) * s


def after_norm_of_another_axis(x, c, s, w):
    x = normalised(x, w).mT
    return x * c + swap_halves(x) * s


# Each has the function of x, the tables and a norm's weight, and the kernels that it becomes.
ROTATIONS = {
    "halves": (lambda x, c, s, _: x * c + swap_halves(x) * s, ["rope"]),
    "neighbours": (lambda x, c, s, _: s * swap_neighbours(x) + c * x, ["rope"]),
    "half tables": (
        lambda x, c, s, _: torch.cat(by_pairs(*x.chunk(2, -1), c[:, :8], s[:, :8]), -1),
        ["rope"],
    ),
    "half tables, neighbours": (
        lambda x, c, s, _: torch.stack(by_pairs(x[..., ::2], x[..., 1::2], c[:, :8], s[:, :8]), -1).flatten(
            -2
        ),
        ["rope"],
    ),
    "in float32": (
        lambda x, c, s, _: ((y := x.float()) * c.float() + swap_halves(y) * s.float()).to(x.dtype),
        ["rope"],
    ),
    "part of a head": (partly, ["rope"]),
    "after a norm": (after_norm, ["rope"]),
    "after a norm of another axis": (after_norm_of_another_axis, ["rms_norm", "rope"]),
    "no sign": (lambda x, c, s, _: x * c + swap_halves(x, sign=1) * s, []),
    "uneven halves": (lambda x, c, s, _: x * c + swap_halves(x, 6) * s, []),
    "another array": (lambda x, c, s, _: x * c + swap_halves(x.flip(0)) * s, []),
    "one angle": (lambda x, c, s, _: x * c[:, :1] + swap_halves(x) * s[:, :1], []),
    "halves in, neighbours out": (
        lambda x, c, s, _: torch.stack(by_pairs(*x.chunk(2, -1), c[:, :8], s[:, :8]), -1).flatten(-2),
        [],
    ),
    "tables that add an axis": (lambda x, c, s, _: x[0] * (c * x) + swap_halves(x[0]) * (s * x), []),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations(device, name):
    function, expected = ROTATIONS[name]
    inputs = normal(device, (2, 3, 16, 16), (16, 16), (16, 16), (16,))
    module, _ = traced_with_weights(function, inputs, [])
    module.recompile()
    assert [node.target.__name__ for node in module.graph.nodes if kernels.is_kernel(node)] == expected
    assert_close(module(*inputs), function(*inputs))


@pytest.mark.parametrize(("table_heads", "expected"), [(1, ["rope"]), (3, ["rms_norm", "rope"])])
def test_a_norm_over_all_heads_joins_the_rotation_if_they_share_its_tables(device, table_heads, expected):
    def function(x, c, s, w):
        x = normalised(x, w).unflatten(-1, (3, 32))
        return x * c + swap_neighbours(x) * s

    inputs = normal(device, (2, 5, 96), (5, table_heads, 32), (5, table_heads, 32), (96,))
    module, _ = traced_with_weights(function, inputs, [])
    module.recompile()
    assert [node.target.__name__ for node in module.graph.nodes if kernels.is_kernel(node)] == expected
    assert_close(module(*inputs), function(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_prompt_s_rotation_before_attention(dynamic):
    def attend(x, *others):
        assert x.shape[-1] == 16  # With a symbolic head, Inductor takes minutes over the norm.
        turned = after_norm(x, *others)
        return F.scaled_dot_product_attention(turned, x, x)

    inputs = normal("cuda", (2, 3, 20, 16), (20, 16), (20, 16), (16,))
    calls = check(attend, *inputs, dynamic=dynamic, inductor=True)
    assert dynamic or calls == {"ROPE": 1, "ATTENTION": 1}


@torch.no_grad()
def test_a_symbolic_head_is_guarded_but_gets_no_bound_that_inductor_would_size_blocks_by():
    """On a GPU, PyTorch's own choice of an attention kernel bounds the head."""
    environments = []

    def backend(module, inputs):
        environments.append(torch._guards.TracingContext.get().fake_mode.shape_env)
        return torch._dynamo.lookup_backend("ridgeline")(module, inputs, options={"inductor": False})

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    ours = torch.compile(attend, backend=backend, dynamic=True, fullgraph=True)
    for width in (16, 32, 640):
        (x,) = normal("cpu", (2, 3, 5, width))
        assert_close(ours(x), attend(x))
    assert len(environments) > 1
    assert all(bounds.upper > 1024 for bounds in environments[0].var_to_range.values())


def softmax_first(logits, renormalize=True):
    weights, ids = logits.float().softmax(-1).topk(2)
    return ids, (weights / weights.sum(-1, keepdim=True) if renormalize else weights).to(logits.dtype)


def softmax_last(logits):
    best, ids = logits.topk(2)
    return ids, 2.5 * best.softmax(-1)


def lowest(logits):
    weights, ids = logits.softmax(-1).topk(2, largest=False)
    return ids, weights


def sum_over_tokens(logits):
    weights, ids = logits.sigmoid().topk(2)
    return ids, weights / weights.sum(0, keepdim=True)


def weights_of_other_scores(logits):
    ids = logits.topk(2)[1]
    return ids, (-logits).sigmoid().gather(1, ids)


@pytest.mark.parametrize(
    ("router", "is_ours"),
    [
        (softmax_first, True),
        (lambda logits: softmax_first(logits, False), True),
        (softmax_last, True),
        (lowest, False),
        (sum_over_tokens, False),
        (weights_of_other_scores, False),
    ],
)
@pytest.mark.parametrize(("tokens", "name"), [(5, "ROUTED_MOE"), (40, "ROUTE")])
def test_routers(device, router, is_ours, tokens, name):
    def layer(x, up, down):
        ids, weights = router(x[:, :8])
        return x + kernels.OPERATORS[kernels.moe](
            x, up, down, ids, weights, None, None, "swiglu", "first", (), None, False
        )

    calls = check(layer, *normal(device, (tokens, 16), (8, 32, 16), (8, 16, 16)))
    assert (name in calls, "topk" in calls, "add" in calls) == (is_ours, not is_ours, False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.gelu((y := F.linear(x, w))[:, :16], approximate="tanh") * y[:, 16:],
        lambda x, w: F.linear(x, w).relu().square(),
    ],
    ids=["Gemma's gate", "squared ReLU"],
)
def test_activations(device, function):
    assert check(function, *normal(device, (5, 16), (32, 16))) == {"LINEAR": 1}


@torch.no_grad()
@pytest.mark.parametrize(
    ("rows", "expected"), [(8, {"RMS_NORM_LINEAR": 1}), (9, {"RMS_NORM": 1, "LINEAR": 1})]
)
def test_a_norm_before_a_frozen_layer(device, rows, expected):
    (x,) = normal(device, (rows, 64))
    model = torch.nn.Sequential(torch.nn.RMSNorm(64, 1e-5), torch.nn.Linear(64, 24), torch.nn.GELU()).to(x)
    ours = compiled(model, freeze=True)
    assert_close(ours(x), model(x))
    assert calls_in(rl.compile_report(ours, x)) == expected
