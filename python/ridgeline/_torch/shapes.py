"""Result shapes for symbolic sizes. C++ has the same rules for concrete ones, and does the checking."""

from collections.abc import Callable
from typing import Any

import torch

from ridgeline._schema import Array, Inputs

GATED = ("swiglu", "geglu", "clamped_swiglu")


def _linear(inputs: Inputs, attributes: dict[str, Any]) -> list[Any]:
    x: Array = inputs[0]
    weight: Array = inputs[1]
    halves = 2 if attributes["activation"] in GATED else 1
    return [*x.shape[:-1], *(rows // halves for rows in weight.shape[:-1])]


def _matmul(inputs: Inputs, _attributes: dict[str, Any]) -> list[Any]:
    a: Array = inputs[0]
    b: Array = inputs[1]
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns]


RESULT_SHAPES: dict[str, Callable[[Inputs, dict[str, Any]], list[Any]]] = {
    "linear": _linear,
    "matmul": _matmul,
    "addmm": _matmul,
}
