"""The keys of `ridgeline.random`: its own, and those of other frameworks.

Pickles name this module, so it keeps its place.
"""

import sys
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from ridgeline._frameworks.arrays import checked_framework, framework_of
from ridgeline._frameworks.pytrees import Node, register_pending, register_pytree
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, dtype_name

Impl: TypeAlias = Literal["threefry", "threefry_legacy", "philox"]

_IMPLS = next(spec.choices for spec in SCHEMAS[INDEX_OF["bits"]].attributes if spec.name == "impl")


def check_impl(function: str, impl: Any) -> None:
    if impl not in _IMPLS:
        raise ValueError(f"{function}: impl is {impl!r}, but must be one of {', '.join(map(repr, _IMPLS))}")


def _check_words(function: str, name: str, data: Array) -> None:
    if dtype_name(data.dtype) not in ("uint32", "int32"):
        raise TypeError(f"{function}: {name} is {dtype_name(data.dtype)}, but must be uint32 or int32")
    if tuple(data.shape[-1:]) != (2,):
        raise ValueError(f"{function}: {name} has shape {list(data.shape)}, but must be [..., 2]")


class Key:
    """One key or an array of them, which can be indexed and unpacked. Nothing is copied.

    Args:
        data: the two words of each key, as uint32 or int32 `[..., 2]`, in any framework and on any device.
        impl: the generator, as for `key`.
    """

    def __init__(self, data: Array, impl: Impl = "threefry") -> None:
        checked_framework("Key", "data", data)
        _check_words("Key", "data", data)
        check_impl("Key", impl)
        self._data = data
        self._impl = impl
        register_pending()

    @property
    def data(self) -> Array:
        return self._data

    @property
    def impl(self) -> Impl:
        return self._impl

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape[:-1])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("Key: this is a single key; split it to get several")
        return self.shape[0]

    def __iter__(self) -> Iterator["Key"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Key":
        if not self.shape:
            raise IndexError("Key: this is a single key; split it to get several")
        return _unchecked(
            self._impl, (self._data[(*(index if type(index) is tuple else (index,)), slice(None))],)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return sys.modules["numpy"].array(self._data.tolist(), "int64").astype(dtype or "uint32")

    def __repr__(self) -> str:
        return f"Key({self._data!r}, {self._impl!r})"


def _unchecked(impl: Impl, children: Any) -> Key:
    """Builds a Key with no checks, since a framework's transforms put placeholders where the data was."""
    key = object.__new__(Key)
    key._data, key._impl = children[0], impl
    return key


register_pytree(Node(Key, ("data",), lambda key: ((key._data,), key._impl), _unchecked))


def _is_typed_jax_key(key: Any) -> bool:
    return dtype_name(key.dtype).startswith("key<")


def words_and_impl(function: str, key: Any) -> tuple[Array, str]:
    """Returns a single key's two words and its generator.

    A bare array means what it does in its own framework.
    """
    if isinstance(key, Key):
        data, impl = key._data, str(key._impl)
    else:
        framework = framework_of(key)
        if framework is None:
            raise TypeError(f"{function}: key is of type {type(key).__name__}, but must be made by key(seed)")
        data, impl = key, "threefry_legacy" if framework == "mlx" else "threefry"
        if framework == "jax":
            data, impl = _read_jax_key(function, key)
        _check_words(function, "key", data)
    if data.ndim != 1:
        raise ValueError(f"{function}: key has shape {list(data.shape[:-1])}, but must be a single key")
    return data, impl


def _read_jax_key(function: str, key: Any) -> tuple[Array, str]:
    jax = sys.modules["jax"]
    if _is_typed_jax_key(key):
        if (impl := str(jax.random.key_impl(key))) != "threefry2x32":
            raise ValueError(f"{function}: key is JAX's {impl!r}, but must be its 'threefry2x32'")
        key = jax.random.key_data(key)
    return key, "threefry" if jax.config.jax_threefry_partitionable else "threefry_legacy"


def of_the_same_kind(key: Any, data: Array) -> Any:
    if isinstance(key, Key):
        register_pending()
        return _unchecked(key._impl, (data,))
    if _is_typed_jax_key(key):
        return sys.modules["jax"].random.wrap_key_data(data, impl="threefry2x32")
    return data
