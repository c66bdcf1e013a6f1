"""What every function of `ridgeline.random` does: decide where its result lives, and make the call."""

import operator
import sys
from numbers import Integral
from typing import Any

from ridgeline._frameworks.arrays import checked_framework, empty_beside, framework_of
from ridgeline._frameworks.jax import eager
from ridgeline._keys import Key, words_and_impl
from ridgeline._ops.dispatch import call
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, Attributes, dtype_name
from ridgeline._ops.transfer import to_device

_WORD = 0xFFFFFFFF


def checked_integer(function: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{function}: {name} is of type {type(value).__name__}, but must be an integer")
    return operator.index(value)


def checked_shape(function: str, name: str, shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    checked = tuple([size if type(size) is int else checked_integer(function, name, size) for size in sizes])
    if checked and min(checked) < 0:
        raise ValueError(f"{function}: {name} is {list(checked)}, but no size may be negative")
    return checked


def result_form(
    function: str, shape: Any, dtype: Any, out: Array | None, dtypes: tuple[str, ...]
) -> tuple[tuple[int, ...], str]:
    """Each is out's if it is left out. The first of `dtypes` is the usual one."""
    if out is not None:
        checked_framework(function, "out", out)
        shape, dtype = tuple(out.shape) if shape is None else shape, out.dtype if dtype is None else dtype
    shape = () if shape is None else checked_shape(function, "shape", shape)
    dtype = dtypes[0] if dtype is None else dtype_name(dtype)
    if dtype not in dtypes:
        raise TypeError(f"{function}: dtype is {dtype}, but must be one of {', '.join(dtypes)}")
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(
            f"{function}: out has shape {list(out.shape)}, but the result has shape {list(shape)}"
        )
    if out is not None and dtype_name(out.dtype) != dtype:
        raise TypeError(f"{function}: out is {dtype_name(out.dtype)}, but must be {dtype}")
    return shape, dtype


def words_beside(words: Any, neighbour: Array, framework: str) -> Array:
    """From the host, or for JAX from one of its own arrays."""
    if framework == "torch":
        import torch

        return torch.tensor(words, dtype=torch.uint32, device=neighbour.device)
    import numpy as np

    words = words if framework_of(words) == "jax" else np.array(words, np.uint32)
    if framework == "jax":
        from ridgeline._frameworks.jax.calls import put_beside

        return put_beside(words, neighbour)
    if framework == "webgpu":
        return to_device(words, "webgpu")
    if framework == "cupy":
        with sys.modules["cupy"].cuda.Device(neighbour.device.id):
            return sys.modules["cupy"].asarray(words)
    return sys.modules["mlx.core"].array(words) if framework == "mlx" else words


def _lies_beside(array: Array, neighbour: Array, framework: str) -> bool:
    """So that the kernel can read it."""
    if framework_of(array) != framework:
        return False
    if framework == "mlx":
        return _mlx_is_lazy()
    return framework == "jax" or bool(array.device == neighbour.device)


def _mlx_is_lazy() -> bool:
    from ridgeline._frameworks.mlx import primitives

    return primitives.extension() is not None


def key_beside(data: Array, neighbour: Array, framework: str) -> tuple[Array | None, tuple[int, int]]:
    """Returns a key as an array that the kernel can read, or else as two words."""
    if _lies_beside(data, neighbour, framework):
        return words_beside(data, neighbour, framework) if framework == "jax" else data, (0, 0)
    first, second = data.tolist()
    words = first & _WORD, second & _WORD
    # As attributes, JAX would compile each key anew.
    return (words_beside(words, neighbour, framework), (0, 0)) if framework == "jax" else (None, words)


def _traced_by_jax(
    arrays: tuple[Any, ...],
    function: str,
    form: Any,
    own_attributes: Any,
    start: int | None,
    total: int | None,
    _options: Any,
) -> Array:
    """The options are those in effect, and only keep their compiled functions apart."""
    return _sample(
        function, arrays[0], form, own_attributes, arrays[1] if start is None else start, total, None, None
    )


def sample(
    function: str,
    key: Any,
    form: tuple[tuple[int, ...], str],
    own_attributes: tuple[float, ...] = (),
    start: Any = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """For `fold_in`, `start` is its data."""
    if (
        like is out is None
        and type(start) is int
        and type(key._data if type(key) is Key else key) in eager.concrete_types
    ):
        if function == "fold_in":  # As a setting, every step would be compiled anew.
            arrays: tuple[Any, ...]
            arrays, start = (key, sys.modules["numpy"].uint32(start & _WORD)), None
        else:
            arrays = (key,)
        return eager.run(_traced_by_jax, arrays, function, form, own_attributes, start, total, state.values)
    return _sample(function, key, form, own_attributes, start, total, like, out)


def _sample(
    function: str,
    key: Any,
    form: tuple[tuple[int, ...], str],
    own_attributes: tuple[float, ...],
    start: Any,
    total: int | None,
    like: Array | None,
    out: Array | None,
) -> Array:
    data, impl = words_and_impl(function, key)
    is_number = isinstance(start, int | Integral)
    neighbour = like if out is None else out
    if neighbour is None:
        follows_start = not is_number and framework_of(data) == "numpy" and framework_of(start)
        neighbour = start if follows_start else data
    framework = checked_framework(function, "like", neighbour)
    if out is not None and framework in ("jax", "mlx"):
        raise TypeError(f"{function}: out was given, but {framework.upper()} arrays are immutable")

    key_array, words = key_beside(data, neighbour, framework)
    start_array = start if not is_number and _lies_beside(start, neighbour, framework) else None
    folds = function == "fold_in"
    start = 0 if start_array is not None else checked_integer(function, "data" if folds else "start", start)
    start = start & _WORD if folds else start
    if total is not None:
        total = checked_integer(function, "total", total)
        if total == 0 and 0 not in form[0]:
            raise ValueError(f"{function}: total is 0, but the slice is not empty")

    after_start: Attributes = (total or 0, *own_attributes)
    if framework == "jax":
        from ridgeline._frameworks.jax import calls

        eager.remember_type(key)
        # As an attribute, every step would be compiled anew.
        if folds and start_array is None:
            start, start_array = 0, words_beside(start, neighbour, framework)
        attributes = (impl, (0, 0), start, *after_start)
        return calls.call(INDEX_OF[function], (key_array, start_array), None, attributes, state.values, form)
    if framework == "mlx" and _mlx_is_lazy():
        from ridgeline._frameworks.mlx import primitives

        attributes = (impl, words, start, *after_start)
        return primitives.call(
            INDEX_OF[function], (key_array, start_array), None, attributes, state.values, form
        )
    if out is None:
        out = empty_beside(neighbour, "numpy" if framework == "mlx" else framework, *form)
    call(INDEX_OF[function], (key_array, start_array), out, (impl, words, start, *after_start))
    if framework == "mlx":
        from ridgeline._frameworks.mlx import copying

        return copying.from_numpy(out)
    return out
