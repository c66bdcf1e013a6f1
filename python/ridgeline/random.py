"""Counter-based random numbers: JAX's streams, and the same bits on every device.

The positional arguments are those of `jax.random`. The sampling functions also take:

    start: the index of the result's first element in the key's stream, which is in row-major order. It may be
        an array of one integer on the result's device.
    total: the whole stream's length. Only a slice of a `"threefry_legacy"` stream needs it.
    like: an array whose framework and device the result takes. By default they are the key's.
    out: where to write. It also gives the shape and dtype, if those are left out.
"""

import math
from collections.abc import Sequence
from typing import Any

from ridgeline._frameworks.arrays import checked_framework, framework_of
from ridgeline._keys import Impl, Key, check_impl, of_the_same_kind
from ridgeline._ops.sampling import checked_integer, checked_shape, result_form, sample, words_beside
from ridgeline._ops.schema import Array, dtype_name

__all__ = ["Key", "bernoulli", "bits", "fold_in", "key", "normal", "normal_sum", "split", "uniform"]

_REALS = ("float32", "float16", "bfloat16", "float64")
_UNSIGNED = ("uint32", "uint8", "uint16", "uint64")

_Shape = Sequence[int] | int | None


def key(seed: int, impl: Impl = "threefry", *, like: Array | None = None) -> Key:
    """Makes a key on the host, or in the framework and on the device of `like`.

    Args:
        seed: as in JAX by default, Threefry keeps only its low 32 bits. Philox keeps 64.
        impl: `"threefry"` is JAX's stream since 0.5, `"threefry_legacy"` its stream before, and `"philox"`
            the fastest on a GPU.
    """
    seed = checked_integer("key", "seed", seed)
    check_impl("key", impl)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"key: seed is {seed}, but must fit in 64 bits")
    high, low = divmod(seed % 2**64, 2**32)
    framework = "numpy" if like is None else checked_framework("key", "like", like)
    return Key(words_beside([high if impl == "philox" else 0, low], like, framework), impl)


def split(key: Any, num: Sequence[int] | int = 2) -> Any:
    """Returns `num` new keys, of the same kind as `key` and on its device."""
    return of_the_same_kind(key, sample("split", key, ((*checked_shape("split", "num", num), 2), "uint32")))


def fold_in(key: Any, data: Array | int, *, out: Any = None) -> Any:
    """Derives a key from the low 32 bits of `data`.

    With `out=key`, a key in device memory advances in place.
    """
    words = out.data if isinstance(out, Key) else out
    form = result_form("fold_in", (2,), None, words, ("uint32", "int32"))
    folded = sample("fold_in", key, form, start=data, out=words)
    return of_the_same_kind(key, folded) if out is None else out


def bits(
    key: Any,
    shape: _Shape = None,
    dtype: Any = None,
    *,
    start: Array | int = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Unsigned integers of 8, 16, 32 (the default) or 64 bits."""
    return sample("bits", key, result_form("bits", shape, dtype, out, _UNSIGNED), (), start, total, like, out)


def _is_array(value: Any) -> bool:
    """NumPy's scalars count as numbers."""
    if isinstance(value, int | float):
        return False
    framework = framework_of(value)
    return framework is not None and (framework != "numpy" or value.ndim > 0)


def _check_broadcast(function: str, name: str, array: Array, shape: tuple[int, ...], out: Any) -> None:
    if out is not None:
        raise TypeError(f"{function}: {name} is an array, but with out must be a number")
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, needed) for size, needed in sizes):
        raise ValueError(
            f"{function}: {name} has shape {list(array.shape)}, but must broadcast to {list(shape)}"
        )


def _followed(like: Array | None, array: Array) -> Array | None:
    """The result takes the framework and device of an array of parameters, unless that array is NumPy's."""
    return array if like is None and framework_of(array) != "numpy" else like


def uniform(
    key: Any,
    shape: _Shape = None,
    dtype: Any = None,
    minval: Array | float = 0.0,
    maxval: Array | float = 1.0,
    *,
    start: Array | int = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Uniform values from `minval` up to `maxval`, in float32 (the default), float16, bfloat16 or float64.

    Bounds that are arrays are applied afterwards, by their framework's arithmetic.
    """
    form = result_form("uniform", shape, dtype, out, _REALS)
    arrays = [(name, bound) for name, bound in (("minval", minval), ("maxval", maxval)) if _is_array(bound)]
    if not arrays:
        return sample("uniform", key, form, (minval, maxval), start, total, like, out)
    for name, bound in arrays:
        _check_broadcast("uniform", name, bound, form[0], out)
        like = _followed(like, bound)
    unit = sample("uniform", key, form, (0.0, 1.0), start, total, like)
    values = unit * (maxval - minval) + minval
    return values.to(unit.dtype) if framework_of(unit) == "torch" else values.astype(unit.dtype)


def _in_float32(function: str, draw_dtype: Any, dtype: str) -> int:
    """Encodes `draw_dtype` as the C ABI's `in_float32`: 1 for float32, -1 for 16 bits, 0 for the default."""
    if draw_dtype is None:
        return 0
    name = dtype_name(draw_dtype)
    if name not in (dtype, "float32"):
        raise ValueError(f"{function}: draw_dtype is {name}, but must be float32 or the result's {dtype}")
    return 1 if name == "float32" else -1


def normal(
    key: Any,
    shape: _Shape = None,
    dtype: Any = None,
    *,
    draw_dtype: Any = None,
    start: Array | int = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Standard normals, in float32 (the default), float16, bfloat16 or float64.

    16-bit normals are sampled in float32 and rounded. With `draw_dtype` set to the result's dtype, Threefry
    gives JAX's instead, which have no tails and take only 128 values in bfloat16 and 1024 in float16.
    """
    form = result_form("normal", shape, dtype, out, _REALS)
    return sample("normal", key, form, (_in_float32("normal", draw_dtype, form[1]),), start, total, like, out)


def normal_sum(
    key: Any,
    shape: Sequence[int] | int,
    dtype: Any = None,
    *,
    draw_dtype: Any = None,
    start: Array | int = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Returns the sum of what `normal` would give, as a scalar of that dtype, without storing the samples."""
    form = result_form("normal_sum", (), dtype, out, _REALS)
    count = math.prod(checked_shape("normal_sum", "shape", shape))
    attributes = (_in_float32("normal_sum", draw_dtype, form[1]), count)
    return sample("normal_sum", key, form, attributes, start, total, like, out)


def bernoulli(
    key: Any,
    p: Array | float = 0.5,
    shape: _Shape = None,
    *,
    start: Array | int = 0,
    total: int | None = None,
    like: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Booleans: whether a float32 uniform is below `p`. For an array `p`, the uniform has its dtype."""
    if not _is_array(p):
        form = result_form("bernoulli", shape, None, out, ("bool",))
        return sample("bernoulli", key, form, (p,), start, total, like, out)
    probabilities: Array = p
    shape = tuple(probabilities.shape) if shape is None else shape
    form = result_form("bernoulli", shape, probabilities.dtype, None, _REALS)
    _check_broadcast("bernoulli", "p", probabilities, form[0], out)
    return sample("uniform", key, form, (0.0, 1.0), start, total, _followed(like, p)) < p
