"""The dequantised copy that a quantised layer shows as its `weight`."""

from collections.abc import Callable
from typing import Any

import torch

from ridgeline._ops.schema import Array

_ASSIGNMENTS = {"__set__", "__setitem__"}


class _ReadOnly(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = function.__name__, keywords or {}
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        target = (arguments[0] if arguments else keywords.get("tensor")) if in_place else keywords.get("out")
        if isinstance(target, cls):
            raise RuntimeError(
                "ridgeline: a quantised layer's weight cannot be changed; "
                "merge adapters or edit weights before accelerate"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords)
            return (
                result.as_subclass(cls) if any(_shares_memory(result, each) for each in arguments) else result
            )


def _shares_memory(result: Any, argument: Any) -> bool:
    return (
        isinstance(argument, _ReadOnly)
        and torch.is_tensor(result)
        and result.untyped_storage() is argument.untyped_storage()
    )


def read_only(copy: Array) -> Array:
    """A write to the copy would be lost, so it raises. That holds for its views and its `data` too."""
    return copy if torch.compiler.is_compiling() else copy.as_subclass(_ReadOnly)
