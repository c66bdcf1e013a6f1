"""What the simulator knows of an operation: its arrays, and the work that C++ gives a time."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

# The fields of `Work` in C++ that differ from its defaults.
Work: TypeAlias = dict[str, Any]

_MOST_SIZE = 1 << 60


class Tensor(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str
    value_bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def order(self) -> list[int]:
        """Its axes, counted from the end, in order of increasing stride."""
        axes = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] > 1 and self.strides[axis]]
        return sorted(axes, key=lambda axis: self.strides[axis])

    @property
    def is_dense(self) -> bool:
        return (
            sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
            == self.elements - 1
        )


# Each argument is a Tensor, a list of them, or a Python value.
Arguments: TypeAlias = Sequence[Any]


def tensors_in(arguments: Arguments) -> list[Tensor]:
    flat = (
        part for argument in arguments for part in (argument if isinstance(argument, list) else [argument])
    )
    return [part for part in flat if isinstance(part, Tensor) and part.shape]


def read_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.distinct * tensor.value_bytes for tensor in tensors)


def is_sound(work: Work) -> bool:
    """Whether every size is a positive integer in the range that the C++ simulator needs."""
    sizes = [value for value in work.values() if not isinstance(value, bool | str)]
    return all(type(size) is int and 0 < size < _MOST_SIZE for size in sizes)


class Operation(NamedTuple):
    name: str
    shapes: str
    work: Work

    @property
    def has_rule(self) -> bool:
        return self.work["kind"] not in ("unknown", "transfer")


# These reach only a part of their first argument.
_INDEXING = re.compile("index|scatter|gather|take|put|embedding")


def estimated(name: str = "", arguments: Arguments = (), results: Arguments = ()) -> Work:
    """For an operation with no rule: a strided pass that reads its arguments and writes its results.

    Results that are not known are taken to be as large as the largest argument.
    """
    read, written = tensors_in(arguments), tensors_in(results)
    if read and _INDEXING.search(name):
        others = read[1:] if name.endswith("_") or not written else written
        read, written = read[1:] + sorted(others, key=lambda tensor: tensor.elements)[-1:], others
    written = written or sorted(read, key=lambda tensor: tensor.elements)[-1:]
    count = max((tensor.elements for tensor in written), default=1)
    sizes = {"columns": count, "moved_bytes": read_bytes([*read, *written])}
    return {"kind": "unknown", "access": "strided"} | {
        field: min(max(size, 1), _MOST_SIZE - 1) for field, size in sizes.items()
    }
