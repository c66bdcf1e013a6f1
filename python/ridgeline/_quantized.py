"""Quantised arrays.

Pickles name this module, so it keeps its place.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from ridgeline import _native
from ridgeline._frameworks.pytrees import Node, register_pending, register_pytree
from ridgeline._ops.schema import BLOCK_COLUMNS, Array, Parts, dtype_name, third_part_name

FloatFormat: TypeAlias = Literal["fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4"]
Format: TypeAlias = FloatFormat | Literal["int4", "int8"]
Block: TypeAlias = tuple[int, int]

_FP4 = ("mxfp4", "nvfp4")
FOUR_BIT = (*_FP4, "int4")
INTEGERS = ("int4", "int8")


def checked_format(function: str, format: Any) -> str:
    if not isinstance(format, str) or format not in BLOCK_COLUMNS:
        known = ", ".join(map(repr, BLOCK_COLUMNS))
        raise ValueError(f"{function}: format is {format!r}, but must be one of {known}")
    return format


def checked_block(function: str, block: Any) -> Block:
    if (
        not isinstance(block, tuple | list)
        or len(block) != 2
        or not all(hasattr(n, "__index__") for n in block)
    ):
        raise TypeError(f"{function}: block is {block!r}, but must be two integers")
    rows, columns = operator.index(block[0]), operator.index(block[1])
    if not (0 < rows < 2**53 or rows == -1) or not (0 < columns < 2**53 or columns == -1):
        raise ValueError(
            f"{function}: block is {block}, but each size must be positive, or -1 for the whole axis"
        )
    return rows, columns


def check_scales_as_bytes(function: str, framework: str, format: str, dtype: str) -> None:
    """For a framework with no 8-bit floats: refuses new scales whose bytes the format would misread."""
    meant = "float8_e4m3fn" if format == "nvfp4" else "float8_e8m0fnu"
    if dtype.startswith("float8") and dtype != meant:
        raise TypeError(
            f"{function}: the scales would be {dtype}, but {framework} has no such dtype, and {format}'s "
            f"uint8 scales mean {meant}"
        )


def _block_size(size: int, count: int) -> int | None:
    if count == size:
        return 1
    if count == 1:
        return -1
    for block in (128, 32):
        if count == -(-size // block):
            return block
    return None


def _inferred_block(format: str, data: Array, scales: Array) -> Block:
    """Infers the block from the shapes of the data and the scales, by the conventions of checkpoints."""
    if format in INTEGERS and 0 < scales.ndim == data.ndim and scales.shape[-1] > 1:
        length, groups = data.shape[-1] * (2 if format == "int4" else 1), scales.shape[-1]
        return 1, length // groups if length % groups == 0 < length else BLOCK_COLUMNS[format]
    if dtype_name(scales.dtype) == "int32":
        return 1, 128
    if all(count == 1 for count in scales.shape):
        return -1, -1
    if scales.ndim == data.ndim:
        rows = _block_size(data.shape[-2], scales.shape[-2]) if data.ndim > 1 else 1
        columns = _block_size(data.shape[-1], scales.shape[-1])
        if rows is not None and columns is not None:
            return rows, columns
    elif scales.shape == data.shape[:-1]:
        return 1, -1
    elif scales.shape == data.shape[:-2]:
        return -1, -1
    raise ValueError(
        f"Quantized: scales has shape {list(scales.shape)}, which is no usual blocking of data of shape "
        f"{list(data.shape)}; pass block"
    )


class Quantized:
    """Stored values and their scales, which every GEMM takes in place of a matrix. Nothing is copied.

    A real value is (its stored value - the zero point of its block) x the scale of its block x the global
    scale. The parts are checked against one another when they are used.

    Args:
        data: FP8 values, or their bytes as uint8; int8; or 4-bit codes as uint8 `[..., K/2]`, low nibble
            first. FP4 may also be `[..., K/32, 16]`.
        scales: one for each block. Floating-point, or for FP8 and FP4 also UE8M0, where s means
            `2**(s - 127)`: as float8_e8m0fnu, or four to an int32. uint8 is E4M3's bytes for NVFP4, and
            otherwise UE8M0.
        format: `"fp8_e4m3"`, `"fp8_e5m2"`, `"mxfp4"`, `"nvfp4"`, `"int4"` or `"int8"`.
        block: what one scale covers on the last two axes; -1 is the whole axis. By default `(1, 32)` for
            MXFP4, `(1, 16)` for NVFP4, and otherwise what the shapes imply.
        global_scale: for FP8 and FP4, a float32 array: one value, one for each matrix, or `[..., N, 1]`.
        zeros: for integers, a zero point for each block, in the shape of `scales` and the dtype of `data`.
            By default it is 8 for int4, whose codes are 0 to 15, and 0 for int8.
    """

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: Format,
        block: Block | None = None,
        *,
        global_scale: Array | None = None,
        zeros: Array | None = None,
    ) -> None:
        checked_format("Quantized", format)
        optional = {"global_scale": global_scale, "zeros": zeros}
        for name, part in {"data": data, "scales": scales, **optional}.items():
            if not hasattr(part, "ndim") and (part is not None or name not in optional):
                raise TypeError(f"Quantized: {name} is of type {type(part).__name__}, but must be an array")
        third = optional.pop(third_part_name(format))
        for name, part in optional.items():
            if part is not None:
                raise ValueError(f"Quantized: {name} is given, but {format} has none")
        if block is not None:
            block = checked_block("Quantized", block)
        elif format in _FP4:
            block = 1, BLOCK_COLUMNS[format]
        else:
            block = _inferred_block(format, data, scales)
        self._parts: Parts = (data, scales, third, format, *block)
        register_pending()

    @staticmethod
    def from_checkpoint(tensors: Mapping[str, Array], config: Mapping[str, Any]) -> "Quantized":
        """One layer's weight, as `[N, K]` or `[experts, N, K]`, on the device of its tensors.

        Args:
            tensors: the layer's tensors, by the last part of their names, such as `qweight`.
            config: the checkpoint's `quantization_config`, from GPTQ, AWQ, compressed-tensors, FP8, ModelOpt
                or gpt-oss.
        """
        from ridgeline._checkpoints import read_layer

        return read_layer(tensors, config)

    @staticmethod
    def concatenate(weights: Sequence["Quantized"]) -> "Quantized":
        """Joins their rows, as for a layer that computes Q, K and V at once. No real value changes."""
        from ridgeline._rearranging import concatenate

        return concatenate(weights)

    @staticmethod
    def stack(weights: Sequence["Quantized"]) -> "Quantized":
        """Joins them along a new first axis, as for the experts of a layer."""
        from ridgeline._rearranging import stack

        return stack(weights)

    def __getitem__(self, index: Any) -> "Quantized":
        """Takes integers on the leading axes, and slices on any. Columns must start at a block's edge."""
        from ridgeline._rearranging import sliced

        return sliced(self, index)

    def to(self, device: Any = None, *, scales_dtype: Any = None) -> "Quantized":
        """Moves the parts to a device of their framework, and casts floating-point scales."""
        from ridgeline._rearranging import moved

        return moved(self, device, scales_dtype)

    @property
    def data(self) -> Array:
        return self._parts[0]

    @property
    def scales(self) -> Array:
        return self._parts[1]

    @property
    def global_scale(self) -> Array | None:
        return None if self.format in INTEGERS else self._parts[2]

    @property
    def zeros(self) -> Array | None:
        return self._parts[2] if self.format in INTEGERS else None

    @property
    def column_order(self) -> Array | None:
        """For a weight in activation order, the real column that each stored one is."""
        return None

    @property
    def format(self) -> str:
        return self._parts[3]

    @property
    def block(self) -> Block:
        return self._parts[4], self._parts[5]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantised values."""
        shape = list(self._flat_data_shape())
        if self.format in FOUR_BIT:
            shape[-2 if self.block[1] == 1 else -1] *= 2
        return tuple(shape)

    @property
    def ndim(self) -> int:
        return len(self._flat_data_shape())

    @property
    def mT(self) -> "Quantized":  # noqa: N802 - as in every array library.
        """A view with the last two axes swapped."""
        _, scales, _, format, rows, columns = self._parts
        if self.ndim < 2:
            raise ValueError(f"Quantized: the shape is {list(self.shape)}, but a transpose needs two axes")
        if dtype_name(scales.dtype) == "int32" and (rows == 1) == (columns == 1):
            raise ValueError(
                "Quantized: packed scales can be transposed only if the blocks lie along one axis"
            )
        data, scales, third = self._full_parts()
        if self.global_scale is not None and third.shape[-2] > 1:
            raise ValueError("Quantized: a global scale for each row cannot be transposed")
        third = third.swapaxes(-1, -2) if self.zeros is not None else self.global_scale
        return from_parts((data.swapaxes(-1, -2), scales.swapaxes(-1, -2), third, format, columns, rows))

    T = mT

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, format={self.format!r}, block={self.block})"

    @property
    def _third(self) -> Array | None:
        return self._parts[2]

    def _full_parts(self) -> tuple[Array, Array, Any]:
        """The data, the scales and any third part, each with all the axes of the real values."""

        def restored(part: Array, rows: int, columns: int) -> Array:
            shape = tuple(part.shape)
            if len(shape) < self.ndim and columns == -1:
                shape = (*shape, 1)
            if 0 < len(shape) < self.ndim and rows == -1:
                shape = (*shape[:-1], 1, shape[-1])
            return part.reshape(((1,) * self.ndim + shape)[-self.ndim :])

        data, scales, third = self._parts[:3]
        if third is not None:
            third = restored(third, *(self.block if self.format in INTEGERS else (-1, -1)))
        return data.reshape(self._flat_data_shape()), restored(scales, *self.block), third

    def _flat_data_shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = tuple(self.data.shape)
        blocked = self.format in FOUR_BIT and 0 < self.scales.ndim == len(shape) - 1
        if blocked and 2 * shape[-1] == self.block[1] and shape[-2] == self.scales.shape[-1]:
            return (*shape[:-2], shape[-2] * shape[-1])
        return shape


_native.bind_quantized(Quantized)


def from_parts(parts: Any) -> Quantized:
    """Builds a Quantized with no checks, since a pytree's leaves may be anything."""
    quantized = object.__new__(Quantized)
    quantized._parts = parts
    register_pending()
    return quantized


def wrapped(result: Any) -> Any:
    """Converts a result from the extension into the user's form: a tuple of parts becomes a Quantized."""
    return from_parts(result) if type(result) is tuple else result


def map_arrays(function: Any, argument: Any) -> Any:
    """Applies the function to each array of an argument.

    A Quantized becomes the tuple that the extension takes.
    """
    if isinstance(argument, Quantized):
        return (*(map_arrays(function, part) for part in argument._parts[:3]), *argument._parts[3:])
    return None if argument is None else function(argument)


register_pytree(
    Node(
        Quantized,
        ("data", "scales", "_third"),
        lambda q: (q._parts[:3], q._parts[3:]),
        lambda scheme, leaves: from_parts((*leaves, *scheme)),
    )
)
