"""Runs a function through the `torch.compile` back end, beside PyTorch."""

import copy
from collections import Counter

import torch

import ridgeline as rl


def dtype_on(device):
    """Of which the back end takes products."""
    return torch.float32 if device == "cpu" else torch.float16


def normal(device, *shapes):
    """All but the first are weights, which keep results of unit size."""
    return [
        torch.randn(shape, device=device, dtype=dtype_on(device))
        * (1 if index == 0 or len(shape) < 2 else (torch.Size(shape[1:]).numel()) ** -0.5)
        for index, shape in enumerate(shapes)
    ]


def assert_close(got, expected):
    for one, other in zip(*map(torch.utils._pytree.tree_leaves, (got, expected)), strict=True):
        tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}.get(other.dtype, 1e-9)
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)


def compiled(function, dynamic=False, **options):
    return torch.compile(function, backend="ridgeline", fullgraph=True, dynamic=dynamic, options=options)


def calls_in(report):
    """How often each operation ran. Ours are in capitals."""
    counts = Counter()
    for operation in report.operations:
        if not operation.name.startswith("copy to"):
            counts[operation.name.upper() if operation.in_ridgeline else operation.name] += operation.calls
    return dict(counts)


@torch.no_grad()
def check(function, *inputs, **settings):
    """Results, and inputs afterwards, match PyTorch's at first and in replays. Returns the calls made."""
    ours = compiled(function, **settings)
    for _ in range(3):
        own, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        assert_close((ours(*own), own), (function(*theirs), theirs))
    return calls_in(rl.compile_report(ours, *copy.deepcopy(inputs)))
