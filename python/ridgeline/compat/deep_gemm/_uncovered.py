"""The errors for DeepGEMM's names and arguments that are not covered."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn


def _message(thing: str) -> str:
    return f"{thing} is not covered by ridgeline.compat.deep_gemm"


def refuse(function: str, argument: str) -> NoReturn:
    raise NotImplementedError(f"{function}: {_message(argument)}")


def module_getattr(module: str, functions: Collection[str] = ()) -> Callable[[str], Any]:
    """Makes a module's `__getattr__`.

    The given functions raise only when they are called, since engines import them for every model, and
    replace a missing one with an error that blames the installation.
    """

    def lookup(name: str) -> Any:
        message = _message(f"{module}.{name}")
        if name not in functions:
            raise AttributeError(message)

        def uncovered(*_arguments: object, **_keywords: object) -> NoReturn:
            raise NotImplementedError(message)

        return uncovered

    return lookup
