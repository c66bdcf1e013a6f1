"""PyTorch's own sample inputs for the operations that the back end takes, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from harness.compiled import assert_close, compiled, dtype_on, layouts_of  # noqa: E402

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.slow]

FUNCTIONAL = (
    "linear",
    "conv2d",
    "group_norm",
    "layer_norm",
    "rms_norm",
    "scaled_dot_product_attention",
    "batch_norm",
)
NAMES = [
    *("mm", "bmm", "mv", "addmm", "baddbmm", "matmul", "einsum", "native_layer_norm"),
    *(f"nn.functional.{name}" for name in FUNCTIONAL),
]


@pytest.fixture(scope="module")
def database():
    """Importing the database would forbid changes to PyTorch's global flags, which other tests make."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_samples(database, device, name):
    info = next(info for info in database if info.name == name)
    operation = (
        torch.einsum
        if name == "einsum"
        else getattr(torch.nn.functional if "." in name else torch, name.rpartition(".")[2])
    )
    samples = list(info.sample_inputs(device, dtype_on(device)))
    assert samples
    for index, sample in enumerate(samples):
        sample = sample.noncontiguous() if index % 2 else sample
        given = (*sample.args, sample.input) if name == "einsum" else (sample.input, *sample.args)
        torch.compiler.reset()
        outcomes = []
        for function in (
            compiled(lambda args, kwargs: operation(*args, **kwargs)),
            lambda args, kwargs: operation(*args, **kwargs),
        ):
            torch.manual_seed(0)
            outcomes.append(function(given, sample.kwargs))
        # The samples' values reach 9, so a sum that nearly cancels keeps the rounding errors of much larger
        # terms.
        size = max(
            [
                1.0,
                *(
                    float(each.nan_to_num().abs().max())
                    for each in torch.utils._pytree.tree_leaves(outcomes[1])
                    if each.numel()
                ),
            ]
        )
        assert_close(*torch.utils._pytree.tree_map(lambda each, size=size: each / size, outcomes))
        assert layouts_of(outcomes[0]) == layouts_of(outcomes[1]), sample
