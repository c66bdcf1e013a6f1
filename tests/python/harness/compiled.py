"""Runs a function through the `torch.compile` back end, beside PyTorch."""

import copy
from collections import Counter

import torch

import ridgeline as rl


def dtype_on(device):
    """Returns a dtype in which the back end takes over matmuls on that device."""
    return torch.float32 if device == "cpu" else torch.float16


def normal(device, *shapes):
    """Makes random tensors. All but the first are weights, scaled to keep results near unit size."""
    return [
        torch.randn(shape, device=device, dtype=dtype_on(device))
        * (1 if index == 0 or len(shape) < 2 else (torch.Size(shape[1:]).numel()) ** -0.5)
        for index, shape in enumerate(shapes)
    ]


def network(device):
    nn = torch.nn
    layers = (nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 8, 1))
    return nn.Sequential(*layers).to(device, dtype_on(device)).eval()


def assert_close(got, expected):
    for one, other in zip(*map(torch.utils._pytree.tree_leaves, (got, expected)), strict=True):
        if not torch.is_tensor(other):
            assert one == other
            continue
        tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}.get(other.dtype, 1e-9)
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)


def compiled(function, dynamic=False, inductor=False, **options):
    """Inductor takes seconds for each graph, so a test has to ask for it."""
    options |= {"inductor": inductor}
    return torch.compile(function, backend="ridgeline", fullgraph=True, dynamic=dynamic, options=options)


def calls_in(report):
    """Counts how often each operation ran. The names of ridgeline's operations are in capitals."""
    counts = Counter()
    for operation in report.operations:
        if not operation.name.startswith("copy to"):
            counts[operation.name.upper() if operation.in_ridgeline else operation.name] += operation.calls
    return dict(counts)


def layouts_of(tree):
    """Describes each tensor's layout.

    That is the strides that matter, the first tensor that shares its storage, and its offset from that
    tensor.
    """
    tensors = [
        leaf for leaf in torch.utils._pytree.tree_leaves(tree) if torch.is_tensor(leaf) and leaf.numel()
    ]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (
            [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
            first := storages.index(storage),
            tensor.data_ptr() - tensors[first].data_ptr(),
        )
        for tensor, storage in zip(tensors, storages, strict=True)
    ]


def assert_like_eager(ours, function, inputs, seed=0):
    """Compares values, dtypes, strides, aliasing, the inputs afterwards, and the state of the generator."""
    outcomes = []
    for each in (ours, function):
        given = copy.deepcopy(inputs)
        torch.manual_seed(seed)
        results = each(*given)
        devices = {leaf.device for leaf in given if torch.is_tensor(leaf)}
        outcomes.append((given, results, [torch.rand(2, device=device) for device in devices]))
    assert_close(*outcomes)
    assert layouts_of(outcomes[0]) == layouts_of(outcomes[1])


@torch.no_grad()
def check(function, *inputs, **settings):
    """Asserts that the function matches eager PyTorch, at first and in replays. Returns the calls made."""
    ours = compiled(function, **settings)
    for seed in range(5 if any(torch.is_tensor(given) and given.is_cuda for given in inputs) else 2):
        assert_like_eager(ours, function, inputs, seed)
    return calls_in(rl.compile_report(ours, *copy.deepcopy(inputs)))
