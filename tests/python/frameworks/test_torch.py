"""PyTorch's machinery: compilation, autocast, autograd, fake tensors and modes."""

import pytest

import ridgeline as rl
from harness import cases
from harness.backends import TorchBackend
from harness.trial import Trial

torch = pytest.importorskip("torch")
functional = torch.nn.functional

GATES = (*cases.GATES, "geglu_tanh")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(device, *shapes, requires_grad=False, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad) for shape in shapes]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def torch_linear(x, weight, bias, residual, activation, gate_layout):
    sums = functional.linear(x, weight, bias)
    plain = {None: lambda y: y, "relu": torch.relu, "gelu": functional.gelu, "silu": functional.silu}
    plain["gelu_tanh"] = lambda y: functional.gelu(y, approximate="tanh")
    plain["squared_relu"] = lambda y: torch.relu(y).square()
    if activation in plain:
        return plain[activation](sums) + residual
    if activation == "add_relu":
        return torch.relu(sums + residual)
    first, second = sums.chunk(2, -1)
    gate, up = {
        "first": (first, second),
        "second": (second, first),
        "interleaved": (sums[..., ::2], sums[..., 1::2]),
    }[gate_layout]
    if isinstance(activation, rl.SwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset) + residual
    gates = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
    return plain[gates[activation]](gate) * up + residual


def assert_same_gradients(ours, theirs, inputs):
    """To second order."""
    results = []
    for function in (ours, theirs):
        result = function(*inputs)
        first = torch.autograd.grad(result.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(gradient.sin().sum() for gradient in first), inputs)
        results.append((result, first, second))
    assert_close(results[0][:2], results[1][:2])
    torch.testing.assert_close(results[0][2], results[1][2], atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("case", cases.CASES[::7], ids=str)
def test_cases_on_cpu_tensors(case):
    Trial(TorchBackend("cpu"), case).run()


@pytest.mark.parametrize("gate_layout", cases.GATE_LAYOUTS)
@pytest.mark.parametrize(
    "activation", [None, *cases.PLAIN_ACTIVATIONS, "squared_relu", "add_relu", *GATES], ids=str
)
def test_linear_gradients(device, activation, gate_layout):
    columns = 6 if activation in GATES else 12
    inputs = normal(device, (2, 5, 4), (12, 4), (12,), (5, columns), requires_grad=True)
    assert_same_gradients(
        lambda x, w, b, r: rl.linear(x, w, b, residual=r, activation=activation, gate_layout=gate_layout),
        lambda x, w, b, r: torch_linear(x, w, b, r, activation, gate_layout),
        inputs,
    )


@pytest.mark.parametrize("shapes", [((4,), (3, 4)), ((5, 4), (4,)), ((4,), (4,)), ((0, 4), (3, 4))], ids=str)
def test_linear_gradients_with_vectors(device, shapes):
    assert_same_gradients(rl.linear, functional.linear, normal(device, *shapes, requires_grad=True))


@pytest.mark.parametrize(
    "shapes",
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 5, 4), (4,)), ((2, 5, 4), (4, 3)), ((2, 1, 5, 4), (3, 4, 6))],
    ids=str,
)
def test_matmul_and_addmm_gradients(device, shapes):
    a, b = normal(device, *shapes, requires_grad=True)
    (c,) = normal(device, (a @ b).shape[-1:], requires_grad=True)
    assert_same_gradients(rl.matmul, torch.matmul, [a, b])
    assert_same_gradients(
        lambda c, a, b: rl.addmm(c, a, b, alpha=0.5, beta=-2), lambda c, a, b: a @ b / 2 - 2 * c, [c, a, b]
    )


@pytest.mark.parametrize("wanted", range(3))
def test_gradient_of_one_input_in_mixed_precision(device, wanted):
    inputs = [*normal(device, (40, 32), (24, 32), dtype=torch.bfloat16), *normal(device, (24,))]
    exact = [array.double().requires_grad_() for array in inputs]
    inputs[wanted].requires_grad_()
    rl.linear(*inputs, activation="silu", out_dtype=torch.float32).sum().backward()
    functional.silu(functional.linear(*exact)).sum().backward()
    torch.testing.assert_close(
        inputs[wanted].grad, exact[wanted].grad.to(inputs[wanted].dtype), atol=0.05, rtol=0.02
    )


def test_out_refuses_gradients_and_tells_autograd_of_its_write(device):
    x, weight = normal(device, (3, 4), (4, 4), requires_grad=True)
    out = torch.ones(3, 4, device=device)
    with pytest.raises(RuntimeError, match="linear: x requires grad"):
        rl.linear(x, weight, out=out)
    with pytest.raises(RuntimeError, match="fill: out requires grad"):
        rl.fill(x, 0)
    loss = (x * out).sum()
    with torch.no_grad():
        rl.linear(x, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_is_refused(device):
    x, weight = normal(device, (3, 4), (4, 4))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="x has a tangent"):
        rl.linear(forward_ad.make_dual(x, x), weight)
    with pytest.raises(RuntimeError, match="x has a tangent"):
        torch.func.jvp(lambda x: rl.linear(x, weight), (x,), (x,))


def test_autocast(device):
    x, weight, bias = normal(device, (20, 32), (16, 32), (16,))
    weight.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        result = rl.linear(x, weight, bias)
        assert rl.matmul(x, x.T).dtype == rl.addmm(bias, x, weight.T).dtype == torch.bfloat16
    assert torch.equal(result, rl.linear(x.bfloat16(), weight.bfloat16(), bias))
    result.sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(16, 32), atol=0.1, rtol=0.02)


def network(x, weight, bias, scratch):
    hidden = rl.linear(x, weight, bias, activation=rl.SwiGLU(), out_dtype=torch.float32)
    with rl.options(batch_invariant=True):
        mixed = rl.addmm(bias[:8], hidden, weight[:8, :8], alpha=0.5)
    rl.fill(scratch, 2)
    rl.linear(weight.detach(), weight.detach(), residual=scratch, out=scratch)
    return rl.matmul(mixed, scratch[:8].clone())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_whole_with_dynamic_shapes_and_gradients(device, compiler):
    weight, bias = normal(device, (16, 24), (16,), requires_grad=True)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (5, 9):
        (x,) = normal(device, (rows, 24))
        results = []
        for function in (compiled, network):
            scratch = torch.zeros(16, 16, device=device)
            result = function(x, weight, bias, scratch)
            results.append((result, scratch, torch.autograd.grad(result.sum(), (weight, bias))))
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-4)


def test_compiled_code_follows_options_and_autocast(device):
    graphs = []

    def record(graph, _inputs):
        graphs.append(next(node.args for node in graph.graph.nodes if "ridgeline" in str(node.target)))
        return graph

    compiled = torch.compile(lambda x: rl.linear(x, x), fullgraph=True, backend=record)
    (x,) = normal(device, (8, 8))
    compiled(x)
    with rl.options(batch_invariant=True), torch.autocast(device, torch.bfloat16):
        assert compiled(x).dtype == torch.bfloat16
    assert [arguments[-5] for arguments in graphs] == [False, True]


@pytest.mark.parametrize(
    "case", [*cases.EMPTY, *cases.BATCHES, *cases.EPILOGUES[::3], *cases.ADDMM[::3]], ids=str
)
def test_shape_rule_agrees_with_the_extension(case):
    trial = Trial(TorchBackend("cpu"), case)
    real = trial.call(None)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        fake = trial.call(None)
    assert isinstance(fake, torch._subclasses.FakeTensor)
    assert (fake.shape, fake.dtype) == (real.shape, real.dtype)


def test_tensors_with_no_memory_never_reach_a_kernel():
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(3, 4))
    assert rl.linear(fake, fake).shape == (3, 3)
    meta = torch.empty(3, 4, device="meta")
    assert rl.linear(meta, meta).is_meta
    assert rl.fill(meta, 0) is meta
    with pytest.raises(ValueError, match="matmul: b has shape"):
        rl.matmul(meta, meta)
    with pytest.raises(ValueError, match="linear: weight is on meta, but must be on cpu"):
        rl.linear(torch.ones(3, 4), meta)
    with pytest.raises(TypeError, match="x is sparse"):
        rl.linear(torch.eye(4).to_sparse(), torch.eye(4))


def test_lazily_negated_view(device):
    x, weight = normal(device, (3, 4), (5, 4))
    assert_close(rl.linear(torch._neg_view(x), weight), -x @ weight.T)


def test_functional_transforms_are_right_or_refused(device):
    x, weight = normal(device, (3, 4), (5, 4))
    assert_close(torch.func.functionalize(lambda x: rl.linear((x + 0).mul_(2), weight))(x), 2 * x @ weight.T)
    assert_close(torch.func.grad(lambda y: (y * rl.matmul(x, weight.T)).sum())(x @ weight.T), x @ weight.T)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: rl.linear(x, weight).sum())(x)


WITHOUT_GRADIENTS = {
    "conv2d": lambda x: rl.conv2d(x, x[:1, :, :3, :3]),
    "group_norm": lambda x: rl.group_norm(x, 2),
    "layer_norm": rl.layer_norm,
    "rms_norm's sum": lambda x: rl.rms_norm(x, residual=x)[1],
    "attention": lambda x: rl.attention(x, x, x),
    "grouped_linear": lambda x: rl.grouped_linear(x[0, 0], x[1], torch.arange(5, device=x.device)),
    "quantize": lambda x: rl.dequantize(rl.quantize(x, "fp8_e4m3")),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_vmap_without_gradients(device, name):
    function, x = WITHOUT_GRADIENTS[name], torch.randn(2, 3, 4, 5, 32, device=device)
    assert_close(
        torch.vmap(function, in_dims=1)(x), torch.stack([function(sample) for sample in x.unbind(1)])
    )


def test_vmap(device):
    x, weight = normal(device, (2, 3, 4), (2, 5, 4))
    assert_close(torch.vmap(rl.linear)(x, weight), x @ weight.mT)


def test_dispatch_modes_see_the_call(device):
    seen = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(str(operator))
            return operator(*arguments, **(keywords or {}))

    (x,) = normal(device, (3, 4))
    with Recorder():
        rl.linear(x, x)
    assert seen == ["ridgeline.linear.default"]


def test_inference_mode_and_an_ordinary_result(device):
    with torch.inference_mode():
        (x,) = normal(device, (3, 4))
        result = rl.linear(x, torch.nn.Parameter(x))
        assert_close(rl.addmm(result, x, x.T, out=result), 2 * x @ x.T)
    assert rl.matmul(x, x.T).resize_(100).shape == (100,)


def test_unsupported_dtype_and_mixed_frameworks(device):
    (x,) = normal(device, (3, 4))
    with pytest.raises(TypeError, match="linear: x is float64, but must be float16, bfloat16 or float32"):
        rl.linear(x.double(), x)
    with pytest.raises(TypeError, match="weight is a numpy array, but must be a torch array like x"):
        rl.linear(x, x.cpu().numpy())
