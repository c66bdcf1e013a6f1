"""What is derived from frozen weights, and when."""

import pytest

torch = pytest.importorskip("torch")

import ridgeline as rl  # noqa: E402
from harness.compiled import assert_close, compiled, dtype_on, normal  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 24), nn.Linear(16, 24)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.fixture
def prepared(monkeypatch):
    """Records the shape of each real, not fake, weight that is prepared."""
    shapes, prepare = [], rl.prepare

    def counting(weight, operation):
        if type(weight) is torch.Tensor:
            shapes.append(tuple(weight.shape))
        return prepare(weight, operation)

    monkeypatch.setattr(rl, "prepare", counting)
    return shapes


@torch.no_grad()
def test_all_graphs_share_what_is_derived(device, prepared):
    model = Gated().to(device, dtype_on(device))
    ours, other = compiled(model, freeze=True), compiled(lambda x: model(x.cos()), freeze=True)
    for rows in (3, 4, 5) * 3:
        (x,) = normal(device, (rows, 16))
        assert_close((ours(x), other(x)), (model(x), model(x.cos())))
    assert prepared == [(48, 16)]


def replace_twice(model):
    for _ in range(2):
        model.up.weight.data = model.up.weight.data + 0.05


def swap_unseen_and_say_so(model):
    model.gate.weight.data.mul_(-1)
    torch.autograd.graph.increment_version(list(model.parameters()))


CHANGES = {
    "in place": lambda model: model.gate.weight.add_(0.1),
    "through a view": lambda model: model.up.bias[3].fill_(2),
    "loaded": lambda model: model.load_state_dict(Gated().state_dict()),
    "new memory": replace_twice,
    "new parameter": lambda model: setattr(model.up, "weight", nn.Parameter(-model.up.weight)),
    "declared": swap_unseen_and_say_so,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_that_pytorch_sees_takes_effect(device, change):
    model, (x,) = Gated().to(device, dtype_on(device)), normal(device, (4, 16))
    ours = compiled(model, freeze=True)
    for _ in range(3):
        for _ in range(4):
            assert_close(ours(x), model(x))
        CHANGES[change](model)


@torch.inference_mode()
def test_a_reset_refreshes_weights_made_in_inference_mode(device):
    model, (x,) = Gated().to(device, dtype_on(device)), normal(device, (4, 16))
    ours = compiled(model, freeze=True)
    ours(x)
    model.gate.weight.mul_(-1)
    torch.compiler.reset()
    assert_close(ours(x), model(x))


@torch.no_grad()
def test_a_result_never_lies_in_a_derived_weight(device):
    layer, (x,) = nn.Linear(16, 16).to(device, dtype_on(device)), normal(device, (4, 16))

    def function(x):
        doubled = 2 * layer.weight
        return F.linear(x, doubled), doubled

    ours = compiled(function, freeze=True)
    for _ in range(4):
        results = ours(x)
        assert_close(results, function(x))
        results[1].zero_()
