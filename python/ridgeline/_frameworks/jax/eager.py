"""Eager calls, which run as cached `jit` functions. One then costs a look-up here and one in JAX's own cache.

This module imports nothing of JAX's, so that the dispatcher can ask it first.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ridgeline._prepared import Prepared
from ridgeline._quantized import Quantized

# The types of JAX's arrays and keys that are not tracers. Each is added when a call first shows it.
concrete_types: set[type] = set()


def are_concrete(arguments: tuple[Any, ...]) -> bool:
    for argument in arguments:
        if argument is None or type(argument) in concrete_types:
            continue
        # Transformed filters suit one kind of device, which a traced array does not show.
        weight = (
            argument._weight if type(argument) is Prepared and argument._transformed is None else argument
        )
        if type(weight) not in concrete_types and not (
            type(weight) is Quantized and are_concrete(weight._parts[:3])
        ):
            return False
    return True


def remember_type(array: Any) -> None:
    jax = sys.modules["jax"]
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        concrete_types.add(type(array))


@lru_cache(maxsize=1024)
def _compiled(function: Callable[..., Any], *settings: Any) -> Any:
    def ridgeline(*arrays: Any) -> Any:
        return function(arrays, *settings)

    return sys.modules["jax"].jit(ridgeline)


def run(function: Callable[..., Any], arrays: tuple[Any, ...], *settings: Any) -> Any:
    """Returns `function(arrays, *settings)`, which must give a pytree of arrays."""
    try:
        compiled = _compiled(function, *settings)
    except TypeError:  # A setting is an array, which has no hash.
        return function(arrays, *settings)
    return compiled(*arrays)
