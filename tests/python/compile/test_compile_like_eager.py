"""Programs that compilers get wrong. Each must act as in eager PyTorch, with Inductor and without."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, assert_like_eager, calls_in, check, compiled, normal  # noqa: E402
from ridgeline._compile import costs  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROWS, WEIGHT = (4, 16), (16, 16)
IMAGES, FILTERS = (2, 8, 5, 5), (8, 8, 3, 3)


@pytest.fixture(params=[False, True], ids=["alone", "inductor"])
def inductor(request, monkeypatch):
    """Makes Inductor get the graph, however little of it is left to PyTorch."""
    monkeypatch.setattr(costs, "is_worth_fusing", lambda graph: True)
    return request.param


def reads_strides_and_writes(x, w):
    y = F.conv2d(x, w)
    a = y.as_strided((4,), (1,)).clone()
    y += 1
    return a, y


def writes_through_dropout(x, w):
    h = F.linear(x, w)
    y = F.dropout(h, 0.1, False)
    y += x
    return y * h


def returns_two_copies(x):
    h = x + 1
    return h[:2] * 1.0, h[:2] * 1.0


def rounds_a_norm_to_integers(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(torch.int8) * w


def copies_and_then_writes(x, w):
    y, z = x * 1.0, x.clone()
    x.add_(F.linear(x, w))
    return y, z


def samples_in_an_awkward_order(x, w):
    m = F.conv2d(x, w)
    early = m.sin()
    first, second = torch.randn_like(m), F.dropout(m, 0.5)
    return early + second, torch.randint_like(m, 9), first.sum(1), torch.randperm(5, device=x.device)


def swaps(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def writes_inputs_that_it_reads_in_another_layout(x, y, w):
    first = F.conv2d(x, w, padding=1) + y
    y.add_(x.sin())
    x.add_(first.sin())
    return F.conv2d(x, w, padding=1)


def writes_a_cache(cache, x):
    before = cache.sum(0)
    cache.index_copy_(0, torch.arange(1, 5, device=x.device), x.sin())
    return cache.cos().sum(0) + before


def views_a_copy_and_then_writes_a_part(x):
    kept = x.clone().unsqueeze(0)
    x[1].zero_()
    return kept.relu() + x


def with_noise(x, w):
    m = F.conv2d(x, w)
    return m + torch.randn_like(m)


def overflows(x, w):
    y = F.linear(x, w)
    return torch.where(y > 0, y, torch.tensor(-1e9, dtype=torch.float16, device=y.device))


PROGRAMS = {
    "a new axis in place": (lambda x: (x + 1).unsqueeze_(0), [ROWS]),
    "strides, then a write": (reads_strides_and_writes, [IMAGES, FILTERS]),
    "a write through dropout": (writes_through_dropout, [ROWS, WEIGHT]),
    "two copies": (returns_two_copies, [ROWS]),
    "a norm in integers": (rounds_a_norm_to_integers, [ROWS, (16,)]),
    "noise": (with_noise, [IMAGES, FILTERS]),
    "several random functions": (samples_in_an_awkward_order, [IMAGES, FILTERS]),
    "a constant that overflows": (overflows, [ROWS, WEIGHT]),
    "operations that change nothing": (lambda x: (x / 1.0, x + 0, x.clone(), x**1, x.repeat(1, 1)), [ROWS]),
    "copies, then a write": (copies_and_then_writes, [ROWS, WEIGHT]),
    "writes beside reads": (writes_inputs_that_it_reads_in_another_layout, [(2, 8, 4, 4)] * 2 + [FILTERS]),
    "a cache": (writes_a_cache, [(9, 16), ROWS]),
    "a copy, then a part": (views_a_copy_and_then_writes_a_part, [ROWS]),
    "views of copies": (lambda x: ((y := x.sin()), y.clone()[None], y.clone(), x.clone().view(-1)), [ROWS]),
    "copies of a hidden tensor": (
        lambda x, w: ((y := x.double() @ w.double()).clone(), y.clone()),
        [ROWS, WEIGHT],
    ),
    "a swap": (swaps, [ROWS, ROWS]),
    "views of one result": (lambda x, w: ((y := F.conv2d(x, w).sin()), y[1], y.mT), [IMAGES, FILTERS]),
    "windows of a result": (lambda x, w: F.conv2d(x, w).unfold(2, 2, 1).diagonal(0, 1, 2), [IMAGES, FILTERS]),
    "memory beyond a view": (
        lambda x, w: F.linear(x, w).sin()[:, 1].as_strided((2, 8), (3, 2)) + 1,
        [ROWS, WEIGHT],
    ),
    "noise that is overwritten": (lambda x: F.silu(F.dropout(x, 0.5)).copy_(x + 1), [ROWS]),
    "global pooling": (
        lambda x, w: F.adaptive_avg_pool2d(F.conv2d(x, w.contiguous(memory_format=torch.channels_last)), 1),
        [IMAGES, FILTERS],
    ),
    "bits of a result": (lambda x, w: F.conv2d(x, w).sign().view(torch.uint8) + 1, [IMAGES, FILTERS]),
    "deliberate rounding": (lambda x: ((y := x.float() * 64) - y.bfloat16(), y - y.half().float()), [ROWS]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_program(device, inductor, name):
    function, shapes = PROGRAMS[name]
    ours, inputs = compiled(function, inductor=inductor), normal(device, *shapes)
    for seed in range(5 if device == "cuda" else 2):
        assert_like_eager(ours, function, inputs, seed)


@pytest.mark.parametrize("name", ["strides, then a write", "noise", "views of one result"])
def test_program_with_symbolic_sizes(device, inductor, name):
    function, shapes = PROGRAMS[name]
    assert "CONV2D" in check(function, *normal(device, *shapes), inductor=inductor, dynamic=True)


@torch.no_grad()
def test_a_random_tensor_that_nothing_reads_still_moves_the_generator(device, inductor):
    def function(x):
        torch.rand_like(x)
        return x.sin() + torch.rand_like(x)

    assert_like_eager(compiled(function, inductor=inductor), function, normal(device, ROWS))


@pytest.mark.parametrize("overlapping_first", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_inputs_that_overlap_in_some_calls(device, inductor, overlapping_first, gradients):
    def function(x, y, w):
        z = F.linear(y.sin(), w)
        x.mul_(2)
        return z + y

    ours = compiled(function, inductor=inductor)
    memory, weight = normal(device, (8, 16), WEIGHT)
    weight.requires_grad_(gradients)
    for overlapping in (overlapping_first, not overlapping_first) * 2:
        outcomes = []
        for each in (ours, function):
            own = memory.clone()
            y = own[2:6] if overlapping else own[2:6].clone()
            outcomes.append((each(own[:4], y, weight), own))
        assert_close(*outcomes)


@torch.no_grad()
def test_a_buffer_whose_size_changes(device, inductor):
    class Search(nn.Module):
        def forward(self, x):
            return (x @ self.keys.T).relu() @ self.keys

    model, (x, memory) = Search(), normal(device, ROWS, (11, 16))
    ours = compiled(model, dynamic=None, inductor=inductor)
    for count in [*range(4, 12)] * 4:
        model.keys = memory[:count]
        assert_close(ours(x), model(x))


@torch.no_grad()
def test_what_ridgeline_refuses_is_left_to_pytorch(device):
    def function(x):
        return F.layer_norm(3 * x, (16,), eps=-0.5)

    ours, inputs = compiled(function, dynamic=True), normal(device, ROWS)
    assert_like_eager(ours, function, inputs)
    reasons = {operation.name: operation.reason for operation in rl.compile_report(ours, *inputs).operations}
    assert "eps" in reasons["layer_norm"]


@torch.no_grad()
def test_a_singular_matrix_still_raises(device, inductor, caplog):
    ours = compiled(lambda x: torch.linalg.inv(x) * 2 + 1, inductor=inductor)
    for _ in range(4):
        assert_close(ours(torch.eye(2, device=device)), 2 * torch.eye(2, device=device) + 1)
    with pytest.raises(torch.linalg.LinAlgError):
        ours(torch.zeros(2, 2, device=device))
    caplog.clear()  # In PyTorch 2.10, Inductor cannot take the check.


@torch.no_grad()
def test_symbolic_floats(device):
    def function(q, dropout, eps, factor):
        q = F.layer_norm(q, (16,), eps=eps)
        q = q * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + factor)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=dropout)

    ours, (q,) = compiled(function, dynamic=True), normal(device, (2, 3, 5, 16))
    for numbers in [(0.0, 0.1, 0.5), (0.0, 0.1, 3.0), (0.0, 2.0, 3.0)]:
        assert_like_eager(ours, function, (q, *numbers))
        assert calls_in(rl.compile_report(ours, q, *numbers)) == {
            "LAYER_NORM": 1,
            "RMS_NORM": 1,
            "ATTENTION": 1,
        }


@torch.no_grad()
def test_sizes_that_depend_on_data(device, inductor):
    def function(x, w):
        y = F.linear(x, w)
        return F.linear(y[x[:, 0] > 0], w).sin() + 1, y.relu()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function, inductor=inductor)
        for _ in range(4):
            assert_like_eager(ours, function, normal(device, (9, 16), WEIGHT))


@torch.no_grad()
def test_control_flow_and_operators_that_write(device, inductor):
    def function(x, w, out):
        rl.linear(x, w, out=out)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (F.linear(out, w),)) * 2 + 1

    ours = compiled(function, inductor=inductor)
    for _ in range(3):
        assert_like_eager(ours, function, normal(device, ROWS, WEIGHT, ROWS))


def test_random_numbers_and_copies_in_a_graph_with_gradients(device):
    def function(x, w):
        y = F.linear(x, w)
        return F.dropout(y, 0.5) + torch.rand_like(y), x / 1.0

    x, weight = normal(device, ROWS, WEIGHT)
    assert_like_eager(compiled(function, inductor=True), function, (x, weight.requires_grad_()))


@torch.no_grad()
def test_without_a_compiler_the_rest_runs_as_it_is(caplog, tmp_path):
    def function(x, w):
        return F.layer_norm(F.linear(x, w).sin() * 3.25, (16,)).cos()

    inputs = normal("cpu", ROWS, WEIGHT)
    with torch._inductor.config.patch(
        {"cpp.cxx": (str(tmp_path / "no compiler"),), "force_disable_caches": True}
    ):
        ours = compiled(function, inductor=True)
        assert_like_eager(ours, function, inputs)
    report = rl.compile_report(ours, *inputs)
    assert calls_in(report) == {"LINEAR": 1, "LAYER_NORM": 1, "sin": 1, "mul": 1, "cos": 1}
    assert "compiler" in report.not_fused[0]
    assert "Inductor could not compile" in caplog.text
    caplog.clear()


@torch.no_grad()
def test_a_cache_is_written_in_place(device):
    def function(cache, position, x):
        cache.index_copy_(1, position, x.sin())
        cache[:, 0] = x[:, 0]
        return F.scaled_dot_product_attention(x, cache, cache) * 2

    cache, x = normal(device, (2, 4096, 64), (2, 1, 64))
    inputs = (cache, torch.tensor([7], device=device), x)
    ours = compiled(function, inductor=True)
    assert_like_eager(ours, function, inputs)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        ours(*inputs)
    events = profile.events()
    assert not [
        event for event in events if event.name == "aten::copy_" and list(cache.shape) in event.input_shapes
    ]
    assert max(max(event.cpu_memory_usage, event.device_memory_usage) for event in events) < cache.nbytes
