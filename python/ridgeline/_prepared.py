"""Weights that are laid out for an operation, and declared constant.

Pickles name this module, so it keeps its place.
"""

from typing import Any

from ridgeline import _native
from ridgeline._frameworks.pytrees import Node, register_pending, register_pytree
from ridgeline._ops.schema import Array


class Prepared:
    """What `prepare` returns. Every GEMM operation, and `conv2d`, takes it in place of the weight."""

    _weight: Array
    _transformed: Array | None  # The filters after Winograd's transform, if the back end uses them.

    def __init__(self) -> None:
        raise TypeError("Prepared: only ridgeline.prepare makes these")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original weight."""
        return tuple(self._weight.shape)

    def __repr__(self) -> str:
        return f"Prepared(shape={self.shape})"


_native.bind_prepared(Prepared)


def standing_for(weight: Array, transformed: Array | None = None) -> Prepared:
    prepared = object.__new__(Prepared)
    prepared._weight = weight
    prepared._transformed = transformed
    register_pending()
    return prepared


def unprepared(argument: Any) -> Any:
    return argument._weight if isinstance(argument, Prepared) else argument


register_pytree(
    Node(
        Prepared,
        ("_weight", "_transformed"),
        lambda prepared: ((prepared._weight, prepared._transformed), ()),
        lambda _, children: standing_for(*children),
    )
)
