from collections.abc import Callable
from typing import Any

_Arrays = tuple[Any, ...]
_Attributes = tuple[float | str, ...]
_Options = tuple[bool, bool, int, int, str]

def version() -> str: ...
def built_with_cuda() -> bool: ...
def schemas() -> tuple[
    tuple[str, tuple[tuple[str, bool, bool], ...], tuple[tuple[str, tuple[str, ...]], ...], str],
    ...,
]: ...
def dtypes() -> tuple[str, ...]: ...
def formats() -> tuple[tuple[str, int], ...]: ...
def devices() -> tuple[dict[str, Any], ...]: ...
def attention_tiles() -> tuple[tuple[int, int, int, int, bool, int], ...]: ...
def tiles() -> tuple[tuple[str, int, int, bool], ...]: ...
def xla_handlers() -> tuple[object, object]: ...
def check(operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, /) -> tuple[Any, ...]: ...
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
    allocate: Callable[[int], tuple[object, int]],
    /,
) -> None: ...
def bind_quantized(quantized: type, /) -> None: ...
def bind_prepared(prepared: type, /) -> None: ...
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
def try_torch_guessing(
    operation: int, inputs: _Arrays, out: Any, attributes: _Attributes, options: _Options, /
) -> Any: ...
def class_names() -> tuple[str, ...]: ...
def architecture(name: str, batch: int, side: int, tokens: int, /) -> tuple[dict[str, Any], ...]: ...
def simulate(
    works: tuple[dict[str, Any], ...],
    device: dict[str, Any],
    model: str,
    vendor: tuple[float, ...],
    efficiencies: tuple[float, ...],
    /,
) -> tuple[tuple[int, float, float, float, float], ...]: ...
def explain(
    works: tuple[dict[str, Any], ...],
    activities: tuple[tuple[Any, ...], ...],
    host_waits: tuple[tuple[float, float], ...],
    stream_waits: tuple[tuple[float, float], ...],
    device: dict[str, Any] | None,
    vendor: tuple[float, ...],
    /,
) -> tuple[tuple[str, int, float], ...]: ...
