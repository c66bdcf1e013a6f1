"""Runs a little real arithmetic while a model is being built or traced."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def outside_modes(function: Callable[..., Result], *arguments: Any) -> Result:
    """PyTorch's modes, transforms, autocast and default device belong to a thread, so it takes another."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()
