"""`DeviceArray`: a strided view of a buffer on the WebGPU device."""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np

from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES, dtype_index
from ridgeline._frameworks.webgpu.library import offer_installed
from ridgeline._ops.dispatch import call
from ridgeline._ops.schema import DLPACK_DEVICE_TYPES, INDEX_OF, Array

_POINTWISE, _SOFTMAX = INDEX_OF["pointwise"], INDEX_OF["softmax"]
_DEVICE_TYPE = DLPACK_DEVICE_TYPES["webgpu"]


class DeviceArray:
    """What `to_device` returns. Every operation that WebGPU supports takes it, and returns another.

    It has NumPy's `shape`, `dtype` and `strides`, its views by slices, `transpose` and `reshape`, and
    the operators `+`, `-`, `*` and `/`.
    """

    __slots__ = ("_address", "_owner", "dtype", "shape", "strides")
    device = "webgpu"

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> None:
        self._owner, self._address = owner, address
        self.shape, self.strides, self.dtype = shape, strides, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def T(self) -> "DeviceArray":  # noqa: N802 - as in NumPy.
        return self.transpose()

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._viewed(lambda array: array.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return self._viewed(lambda array: array.swapaxes(first, second))

    def reshape(self, *shape: Any) -> "DeviceArray":
        """A view if the strides allow one, and otherwise a copy."""
        try:
            return self._viewed(lambda array: array.reshape(*shape, copy=False))
        except ValueError:
            return self.copy()._viewed(lambda array: array.reshape(*shape, copy=False))

    def copy(self) -> "DeviceArray":
        """A row-major copy, on the device."""
        return self.astype(self.dtype)

    def astype(self, dtype: Any) -> "DeviceArray":
        """A row-major copy. Only float16, bfloat16 and float32 convert to one another."""
        return pointwise("copy", self, out=empty(self.shape, dtype))

    def block_until_ready(self) -> "DeviceArray":
        """Waits until the device has done all that was queued."""
        _native.device_synchronize()
        return self

    def tolist(self) -> Any:
        return download(self).tolist()

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if type(index) is tuple else (index,)
        for part in parts:
            if isinstance(part, bool) or not (
                part is None or part is ... or isinstance(part, int | np.integer | slice)
            ):
                raise TypeError(
                    f"DeviceArray: an index must be an integer or a slice, not {type(part).__name__}"
                )
        # With an ellipsis, NumPy gives a view even of one element.
        return self._viewed(lambda array: array[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index: Any, value: Any) -> None:
        source = value if isinstance(value, DeviceArray) else upload(np.asarray(value, self.dtype))
        pointwise("copy", source.copy() if source._owner is self._owner else source, out=self[index])

    def _combined(self, function: str, other: Any) -> "DeviceArray":
        if not isinstance(other, DeviceArray | int | float):
            other = upload(np.asarray(other, np.float32))
        dtype = self.dtype if getattr(other, "dtype", self.dtype) == self.dtype else "float32"
        shape = np.broadcast_shapes(self.shape, getattr(other, "shape", ()))
        return pointwise(function, self, other, out=empty(shape, dtype, order_like(shape, self, other)))

    def _reflected(self, function: str, other: Any) -> "DeviceArray":
        result = upload(np.asarray(other, np.float32))._combined(function, self)
        return result.astype(self.dtype) if isinstance(other, int | float) else result

    __add__ = __radd__ = partialmethod(_combined, "add")
    __mul__ = __rmul__ = partialmethod(_combined, "mul")
    __sub__ = partialmethod(_combined, "sub")
    __truediv__ = partialmethod(_combined, "div")
    __rsub__ = partialmethod(_reflected, "sub")
    __rtruediv__ = partialmethod(_reflected, "div")
    __neg__ = partialmethod(_combined, "mul", -1)
    __array_priority__ = 1  # So that NumPy's operators defer to these.

    def _compared(self, _other: object) -> NoReturn:
        raise TypeError("DeviceArray: there are no comparisons on WebGPU; call ridgeline.to_numpy first")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("DeviceArray: an array with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(download(self))

    def __float__(self) -> float:
        return float(download(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("DeviceArray: the host cannot read it without a copy")
        return np.asarray(download(self), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy holds the values, since an address means nothing elsewhere."""
        from ridgeline import to_device

        return to_device, (download(self), self.device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype.name}, device={self.device!r})"

    def _viewed(self, view: Callable[[Array], Array]) -> "DeviceArray":
        """NumPy works out the view, on an array of this layout whose elements are never read."""
        ghost = np.lib.stride_tricks.as_strided(np.empty(1, f"u{self.itemsize}"), self.shape, self.strides)
        seen = view(ghost)
        offset = seen.ctypes.data - ghost.ctypes.data if seen.size else 0
        return DeviceArray(self._owner, self._address + offset, seen.shape, seen.strides, self.dtype)


def strided_view(
    array: DeviceArray, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: Any
) -> DeviceArray:
    """Any view of the same buffer. The strides, and the offset from the first element, are in bytes."""
    return DeviceArray(array._owner, array._address + offset, tuple(shape), tuple(strides), dtype)


def allocator(shape: tuple[int, ...], dtype: Any, order: Sequence[int] = ()) -> Callable[[], DeviceArray]:
    """`order` lists the axes from the outermost in memory, and is empty for a row-major array."""
    offer_installed()
    # The extension remembers dtypes by identity, so this takes NumPy's own instance.
    dtype = np.dtype(NUMPY_DTYPES[dtype] if isinstance(dtype, str) else np.dtype(dtype).type)
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    size, fixed = math.prod(shape) * dtype.itemsize, tuple(strides)
    return lambda: DeviceArray(*_native.device_allocate(size), shape, fixed, dtype)


def empty(shape: Sequence[int], dtype: Any, order: Sequence[int] = ()) -> DeviceArray:
    return allocator(tuple(shape), dtype, order)()


def axis_order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def order_like(shape: tuple[int, ...], *operands: Any) -> Sequence[int]:
    """The order of the axes of the first operand that has this shape and is not broadcast."""
    arrays = (each for each in operands if isinstance(each, DeviceArray))
    return next(
        (axis_order(each.strides) for each in arrays if each.shape == shape and all(each.strides)), ()
    )


def upload(array: Array) -> DeviceArray:
    """A dense copy of a NumPy array, with its axes in the same order in memory."""
    order = axis_order(array.strides) if all(array.strides) else list(range(array.ndim))
    dense = np.asarray(array.transpose(order), array.dtype.newbyteorder("="), order="C")
    result = empty(array.shape, dense.dtype, order)
    _native.copy_to_device(result._address, dense.ctypes.data, dense.nbytes)
    return result


def download(array: DeviceArray) -> Array:
    """A dense NumPy copy, with its axes in the same order in memory. It waits for the device."""
    order = axis_order(array.strides)
    ordered = array.transpose(order)
    result = np.empty(ordered.shape, array.dtype)
    steps = zip(ordered.shape, ordered.strides, result.strides, strict=True)
    if any(size > 1 and own != dense for size, own, dense in steps) and result.size:
        ordered = ordered.copy()
    _native.copy_to_host(result.ctypes.data, ordered._address, result.nbytes)
    return result.transpose(np.argsort(order))


def pointwise(function: str, a: Array, b: Array | float | None = None, *, out: Array) -> DeviceArray:
    """`out[...] = function(a, b)`. src/ops/pointwise lists the functions."""
    array, scalar = (None, b) if isinstance(b, int | float) else (b, 0.0)
    result: DeviceArray = call(_POINTWISE, (a, array), out, (function, scalar))
    return result


def softmax(x: Array, *, out: Array | None = None) -> Array:
    """Over the last axis."""
    return call(_SOFTMAX, (x,), out, ())


_native.bind_ndarrays(
    DeviceArray,
    dtype_index,
    lambda shape, dtype, order, _device: allocator(shape, dtype, order),
    lambda array: (array._address, array.shape, array.strides, _DEVICE_TYPE, 0),
    None,
)
