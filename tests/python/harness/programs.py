"""Writes random PyTorch programs. A statement is kept if eager PyTorch accepts it and its values are tame."""

import copy
import random

import torch

from harness.compiled import dtype_on

SHAPES = {"x": (2, 8, 4, 4), "y": (2, 8, 4, 4), "z": (2, 4, 8), "w": (8, 8), "f": (8, 8, 3, 3), "b": (8,)}

# Each list is as likely as the others. {a} and {b} are earlier tensors, and {i} and {j} axes.
KERNELS = [
    "F.linear({a}, w)",
    "F.linear({a}, w, b)",
    "F.conv2d({a}, f, b, padding=1)",
    "F.conv2d({a}, f, padding=1)",
    "F.relu(F.conv2d({a}, f, padding=1) + {b})",
    "F.linear({a}, w) + {b}",
    "{a} @ {b}.mT / 4",
    "F.group_norm({a}, 2)",
    "F.layer_norm({a}, (8,), b)",
    "F.rms_norm({a}, (8,), b, 0.1)",
    "F.scaled_dot_product_attention({a}, {b}, {b})",
    "({a} @ {b}.mT / 8).softmax(-1) @ {b}",
    "F.conv2d(F.interpolate({a}, scale_factor=2.0), f, stride=2, padding=1)",
]
VIEWS = [
    "{a}.transpose({i}, {j})",
    "{a}.permute(0, 2, 3, 1)",
    "{a}.permute(0, 3, 1, 2)",
    "{a}.reshape(2, -1, 8)",
    "{a}.view(-1, 8)",
    "{a}.reshape(-1, 8, 4, 4)",
    "{a}.flatten({i})",
    "{a}.unsqueeze({i})",
    "{a}.select({i}, 1)",
    "{a}.narrow({i}, 1, 1)",
    "{a}[..., ::2]",
    "{a}.chunk(2, {i})[1]",
    "{a}[:1].expand_as({a})",
    "{a}.as_strided((2, 8), (3, 2))",
    "{a}.detach()",
    "{a}.diagonal(0, {i}, {j})",
    "{a}.unfold({i}, 2, 2)",
]
COPIES = [
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.clone()",
    "{a} * 1.0",
    "{a} / 1",
    "{a}.double().to({a}.dtype)",
    "F.dropout({a}, 0.3, False)",
    "torch.cat([{a}, {b}], {i})",
]
ARITHMETIC = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "F.relu({a})",
    "F.silu({a})",
    "F.gelu({a})",
    "{a}.mean({i}, keepdim=True)",
    "{a} + torch.rand_like({a})",
    "F.dropout({a}, 0.25)",
]
WRITES = [
    "{a}.add_({b}.sin())",
    "{a}.mul_(0.5)",
    "{a}.relu_()",
    "{a}.copy_({b} + 1)",
    "{a}.select({i}, 0).zero_()",
    "F.silu({a}, inplace=True)",
    "({a} + 1).transpose_({i}, {j})",
    "{a}.clone().unsqueeze_({i})",
]


def _function(lines, results):
    source = "\n    ".join([f"def program({', '.join(SHAPES)}):", *lines, f"return {', '.join(results)},"])
    scope = {"torch": torch, "F": torch.nn.functional}
    exec(source, scope)
    return scope["program"], source


def _is_tame(lines, inputs):
    try:
        (result,) = _function(lines, [f"t{len(lines) - 1}"])[0](*copy.deepcopy(inputs))
    except (RuntimeError, IndexError, ValueError, NotImplementedError):
        return False
    # The result of a write to a tensor that overlaps itself is undefined.
    writes = any(mark in lines[-1] for mark in ("_(", "inplace"))
    overlaps = (
        writes
        and len(set(torch.arange(1 << 16).as_strided(result.shape, result.stride()).flatten().tolist()))
        < result.numel()
    )
    return 1 < result.numel() <= 2048 and result.ndim <= 5 and result.abs().max() < 20 and not overlaps


def random_program(seed, device, length=14):
    """Returns the function, its inputs and its source."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    scales = {"w": 8**-0.5, "f": 72**-0.5}
    inputs = [
        (torch.randn(shape) * scales.get(name, 1)).to(device, dtype_on(device))
        for name, shape in SHAPES.items()
    ]
    lines, names = [], ["x", "y", "z"]
    while len(lines) < length:
        template = choices.choice(choices.choice([KERNELS, KERNELS, VIEWS, COPIES, ARITHMETIC, WRITES]))
        a, b = choices.choice(names[-3:] if choices.random() < 0.7 else names), choices.choice(names)
        line = f"t{len(lines)} = " + template.format(a=a, b=b, i=choices.randrange(4), j=choices.randrange(4))
        if _is_tame([*lines, line], inputs):
            names.append(f"t{len(lines)}")
            lines.append(line)
    function, source = _function(lines, [names[-1], *choices.sample(names[:-1], 2)])
    return function, inputs, source
