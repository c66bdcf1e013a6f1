"""Calls that are checked before their arrays have memory, for frameworks that allocate the results."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ridgeline._ops.schema import Array

# The shape and dtype of the result, for an operation that takes them from `out`.
ResultForm: TypeAlias = tuple[tuple[int, ...], str]


def is_quantized(described: Any) -> bool:
    return not isinstance(described[1], str)


def parts(described: Any) -> list[Any]:
    """The descriptions of the plain arrays that make up an array."""
    return [part for part in described[:3] if part is not None] if is_quantized(described) else [described]


def assembled(results: Sequence[Any], arrays: Iterable[Array]) -> Any:
    """Puts arrays in the places of the results' parts, and returns them as `dispatch.call` does."""
    remaining = iter(arrays)

    def whole(result: Any) -> Any:
        if not is_quantized(result):
            return next(remaining)
        return (*[None if part is None else next(remaining) for part in result[:3]], *result[3:])

    return whole(results[0]) if len(results) == 1 else [whole(result) for result in results]
