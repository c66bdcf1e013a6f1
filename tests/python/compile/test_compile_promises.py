"""What the `torch.compile` back end promises of any graph."""

import gc
import weakref

import pytest

import ridgeline as rl
from ridgeline._ops.options import forced_kernel

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, calls_in, check, compiled, dtype_on, network, normal  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@torch.no_grad()
def test_weights_are_read_live(device):
    model, (x,) = network(device), normal(device, (2, 8, 5, 5))
    ours = compiled(model)
    changes = (
        lambda: model[0].weight.add_(0.1),
        lambda: setattr(model[3].weight, "data", 2 * model[3].weight),
        lambda: setattr(model[3], "bias", nn.Parameter(model[3].bias + 1)),
    )
    for change in changes:
        for _ in range(3):
            assert_close(ours(x), model(x))
        change()
    assert_close(ours(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_models_that_share_a_graph_keep_their_own_weights_and_can_be_freed(device, freeze):
    (x,) = normal(device, (2, 8, 5, 5))
    call = compiled(lambda model: model(x), freeze=freeze)
    models = [network(device) for _ in range(3)]
    for index in list(range(3)) * 3:
        assert_close(call(models[index]), models[index](x))
    weight = weakref.ref(models.pop()[0].weight)
    gc.collect()
    assert weight() is None
    assert_close(call(models[0]), models[0](x))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_new_shapes_are_right_and_earlier_results_stay(device, dynamic, freeze):
    model = network(device)
    ours = compiled(model, dynamic, freeze=freeze)
    inputs = [normal(device, (images, 8, side, side + 1))[0] for images, side in [(2, 5), (3, 7), (4, 9)] * 3]
    results = [ours(x) for x in inputs]
    assert_close(results, [model(x) for x in inputs])
    assert calls_in(rl.compile_report(ours, inputs[-1])) == {"CONV2D": 2, "GROUP_NORM": 1}


@pytest.mark.parametrize("inductor", [False, True])
def test_gradients_are_right(device, inductor):
    model, (x,) = network(device), normal(device, (2, 8, 5, 5))
    ours = compiled(model, inductor=inductor)
    gradients = [
        torch.autograd.grad(each(x).square().mean(), list(model.parameters())) for each in (ours, model)
    ]
    assert_close(*gradients)
    report = rl.compile_report(ours, x)
    assert {"needs gradients" in operation.reason for operation in report.operations} == {True}
    assert bool(report.not_fused) != inductor


def writes_its_input(x, weight):
    y = F.conv2d(x, weight, padding=1)
    x.mul_(2)
    return y + x


def writes_through_a_view(x, weight):
    y = F.conv2d(x, weight, padding=1)
    y.view(2, -1)[:, ::3] = 7
    return F.relu(y)


def reads_an_older_view(x, weight):
    y = F.conv2d(x, weight, padding=1)
    row = y[0]
    y.relu_()
    return row + 1


def writes_a_copy(x, weight):
    y = F.conv2d(x, weight, padding=1)
    rows = y.permute(0, 2, 3, 1).reshape(-1, 8)
    rows.zero_()
    return y, rows


def adds_in_place_to_a_copy(x, weight):
    y = F.conv2d(x, weight, padding=1)
    rows = y.permute(0, 2, 3, 1).contiguous()
    rows += 1
    return y * 2, rows


def writes_a_scaled_copy(x, weight):
    y = x / 1.0
    y[0] = 0
    return F.conv2d(x, weight), y


def reads_strides(x, weight):
    return F.conv2d(x, weight, padding=1).as_strided((4, 7), (9, 2))


def flattens(x, weight):
    return F.conv2d(x, weight).view(2, -1).cumsum(1)


def writes_by_out(x, weight):
    before = F.silu(x)
    torch.neg(x, out=x)
    return F.conv2d(F.silu(x) - before, weight)


@pytest.mark.parametrize(
    "function",
    [
        writes_its_input,
        writes_through_a_view,
        reads_an_older_view,
        writes_a_copy,
        adds_in_place_to_a_copy,
        writes_a_scaled_copy,
        reads_strides,
        flattens,
        writes_by_out,
    ],
)
def test_writes_and_strides_keep_their_meaning(device, function):
    assert check(function, *normal(device, (2, 8, 5, 5), (8, 8, 3, 3)))["CONV2D"] == 1


@torch.no_grad()
def test_results_keep_pytorch_s_layout_and_aliases(device):
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y, y[0], x.contiguous(), F.dropout(x, 0.5, False), x / 1.0

    x, weight = normal(device, (2, 8, 5, 5), (8, 8, 3, 3))
    ours = compiled(function)
    for _ in range(3):
        y, first, same, kept, scaled = ours(x, weight)
        assert y.stride() == function(x, weight)[0].stride()
        assert y.data_ptr() == first.data_ptr()
        assert same.data_ptr() == kept.data_ptr() == x.data_ptr() != scaled.data_ptr()


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_buffer_is_updated_once_a_call(device, freeze):
    model = nn.Sequential(network(device), nn.BatchNorm2d(8).to(device, dtype_on(device)))
    ours, (x,) = compiled(model, freeze=freeze), normal(device, (2, 8, 5, 5))
    for _ in range(4):
        ours(x)
    assert model[1].num_batches_tracked == 4
    assert_close(model[1].running_mean, (1 - 0.9**4) * model[0](x).mean((0, 2, 3)))


@torch.no_grad()
def test_random_numbers_are_new_in_each_call(device):
    ours = compiled(lambda x, weight: F.dropout(F.linear(x, weight), 0.5))
    inputs = normal(device, (8, 16), (16, 16))
    assert len({tuple(ours(*inputs).flatten().tolist()) for _ in range(4)}) == 4


@torch.no_grad()
def test_autocast(device):
    def function(x, weight):
        with torch.autocast(device, enabled=False):
            exact = F.linear(x, weight)
        return F.relu(F.linear(x, weight)), exact + x

    x, weight = (array.float() for array in normal(device, (8, 16), (16, 16)))
    with torch.autocast(device, torch.bfloat16):
        assert check(function, x, weight)["LINEAR"] >= 1


def test_inference_mode_and_our_own_calls(device):
    with torch.inference_mode():
        inputs = normal(device, (8, 16), (16, 16))
        assert check(lambda x, w: F.linear(rl.linear(x, w).sin(), w), *inputs) == {"LINEAR": 2, "sin": 1}


@torch.no_grad()
def test_mlp_under_pytorch_s_compiler(device):
    x, w1, w2 = normal(device, (2, 5, 16), (48, 16), (8, 24))
    function = torch.compile(
        lambda x: rl.mlp(x, w1, None, w2, None, activation="swiglu"),
        backend="aot_eager",
        dynamic=True,
        fullgraph=True,
    )
    assert_close(function(x), rl.linear(rl.linear(x, w1, activation="swiglu"), w2))


@torch.no_grad()
def test_the_report(device):
    ours = torch.compile(lambda x, weight: F.linear(x, weight).erf(), backend="ridgeline")
    inputs = normal(device, (8, 16), (16, 16))
    report = rl.compile_report(ours, *inputs)
    assert (report.graphs, report.not_replayed) == (1, ())
    assert all(operation.microseconds > 0 for operation in report.operations)
    assert {tuple(line.split()[:3]) for line in str(report).splitlines()[1:3]} == {
        ("linear", "ridgeline", "1"),
        ("erf", "PyTorch", "1"),
    }
    with pytest.raises(ValueError, match="ran no graph"):
        rl.compile_report(F.linear, *inputs)


@pytest.mark.parametrize(
    ("options", "message"), [({"froze": True}, "no option 'froze'"), ({"freeze": 1}, "True or False")]
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


@torch.no_grad()
def test_inductor_gets_a_norm_beside_other_work_and_the_report_says_so(device):
    def function(x, weight, scale):
        modulated = F.layer_norm(F.linear(x, weight), (64,)).sin() + scale
        return F.linear(F.layer_norm(F.linear(modulated, weight), (64,)), weight)

    ours, inputs = compiled(function, inductor=True), normal(device, (256, 64), (64, 64), (64,))
    assert_close(ours(*inputs), function(*inputs))
    report = rl.compile_report(ours, *inputs)
    assert calls_in(report) == {"LINEAR": 3, "LAYER_NORM": 1, "layer_norm": 1, "add": 1, "sin": 1}
    assert {each.name: each.reason for each in report.operations if each.reason} == {
        "layer_norm": "Inductor fuses it with the work beside it"
    }
    assert all(operation.microseconds > 0 for operation in report.operations)


@pytest.mark.parametrize("inductor", [False, True])
@torch.no_grad()
def test_options_are_read_in_each_call(inductor):
    ours = compiled(lambda x, weight: F.linear(x, weight).sin() * 2, inductor=inductor)
    inputs = normal("cpu", (8, 16), (16, 16))
    ours(*inputs)
    with forced_kernel("no such kernel"), pytest.raises(ValueError, match="no such kernel"):
        ours(*inputs)


@torch.no_grad()
def test_each_operation_that_we_also_have_gets_a_reason(device):
    def function(x, w, q):
        images = (
            F.conv_transpose2d(x, w)
            + F.conv3d(x[:, :, None], w[:, :4, None], padding=(0, 2, 2), groups=2)[:, :, 0]
        )
        rows = F.layer_norm(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), (5, 16))
        return images, F.linear(rows.double(), q[0, 0].double()), q.flatten() @ q.flatten()

    inputs = normal(device, (2, 8, 5, 5), (8, 8, 3, 3), (2, 2, 5, 16))
    report = rl.compile_report(compiled(function), *inputs)
    assert {each.name for each in report.operations if each.reason} == {
        *("conv_transpose2d", "conv3d", "scaled_dot_product_attention", "layer_norm", "linear", "matmul")
    }


@torch.no_grad()
def test_a_new_operator_behind_many_residual_layers_compiles(device):
    """PyTorch 2.11 and older describe its arguments in a text that doubles with each layer."""
    halve = torch.library.custom_op(
        f"tests::halve_on_{device}", lambda x: x / 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    halve.register_fake(torch.empty_like)

    def function(x, weight):
        for _ in range(40):
            x = x + F.linear(x, weight)
        return halve(x).flip(0).sin() + 1

    x, weight = normal(device, (16, 16), (16, 16))
    assert check(function, x, weight / 512, inductor=True)["LINEAR"] == 40
