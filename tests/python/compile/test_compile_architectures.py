"""Tiny forms of many architectures, with random weights, against eager PyTorch."""

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.architectures import ARCHITECTURES  # noqa: E402
from harness.compiled import layouts_of  # noqa: E402

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.slow]


def tensors_in(result):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(leaf)]


@torch.no_grad()
def compare(name, device, dynamic=False, **options):
    """On a GPU it runs in bfloat16, where the error against float32 may be twice eager PyTorch's."""
    model, inputs = ARCHITECTURES[name]()
    expected = tensors_in(
        model.eval().to(device)(**(inputs := {key: each.to(device) for key, each in inputs.items()}))
    )
    if device == "cuda":
        torch.nn.Module.to(model, torch.bfloat16)
        inputs = {key: each.bfloat16() if each.is_floating_point() else each for key, each in inputs.items()}
    ours = torch.compile(model, backend="ridgeline", dynamic=dynamic, options=options)
    eager = tensors_in(model(**inputs))
    for _ in range(5 if device == "cuda" else 1):
        results = tensors_in(ours(**inputs))
        assert layouts_of(results) == layouts_of(eager)
        for got, usual, exact in zip(results, eager, expected, strict=True):
            assert got.dtype == usual.dtype
            allowed = (
                2 * (usual.double() - exact).norm()
                + (2e-5 if device == "cpu" else 4e-3) * exact.double().norm()
            )
            assert (got.double() - exact).norm() <= allowed
    operations = rl.compile_report(ours, **inputs).operations
    assert any(operation.in_ridgeline for operation in operations)
    also_ours = (
        "linear",
        "matmul",
        "addmm",
        "bmm",
        "conv2d",
        "layer_norm",
        "group_norm",
        "scaled_dot_product_attention",
    )
    assert all(each.in_ridgeline or each.reason for each in operations if each.name in also_ours)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(device, name):
    compare(name, device, inductor=False)


@pytest.mark.parametrize("name", ["qwen3", "flux", "test_resnet"])
def test_through_inductor(device, name):
    compare(name, device)


@pytest.mark.parametrize("name", ["llama", "vit", "test_resnet", "autoencoder"])
def test_frozen_with_symbolic_sizes(device, name):
    compare(name, device, dynamic=True, freeze=True, inductor=name == "llama")
