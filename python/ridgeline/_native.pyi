from collections.abc import Callable
from typing import Any

_Arrays = tuple[Any, ...]
_Attributes = tuple[float | str, ...]
_Options = tuple[bool, bool, int, int, str]

def version() -> str: ...
def built_with_cuda() -> bool: ...
def schemas() -> tuple[
    tuple[str, tuple[tuple[str, bool], ...], tuple[tuple[str, tuple[str, ...]], ...]], ...
]: ...
def devices() -> tuple[dict[str, Any], ...]: ...
def tiles() -> tuple[tuple[int, int, bool], ...]: ...
def xla_handler() -> object: ...
def check(
    operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, /
) -> tuple[tuple[int, ...], str]: ...
def kernels(
    operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, options: _Options, /
) -> tuple[tuple[str, float], ...]: ...
def run(
    operation: int,
    inputs: _Arrays,
    out: Any,
    attributes: _Attributes,
    options: _Options,
    stream: int,
    allocate: Callable[[int], tuple[object, int]] | None,
    /,
) -> None: ...
def bind_torch(
    types: tuple[type, type],
    dtypes: tuple[Any, ...],
    strided_factories: tuple[Callable[..., Any] | None, ...],
    interceptors: tuple[Callable[[], object], ...],
    is_autocast_enabled: Callable[[], bool],
    is_grad_enabled: Callable[[], bool],
    increment_version: Callable[[Any], None],
    forward_ad: object,
    /,
) -> None: ...
def run_torch(
    operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, options: _Options, /
) -> Any: ...
def try_torch(
    operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, options: _Options, /
) -> Any: ...
