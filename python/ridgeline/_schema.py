"""The operations as C++ describes them, and the types that a call is made of."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ridgeline import _native

Array: TypeAlias = Any
Inputs: TypeAlias = tuple[Array | None, ...]
Attributes: TypeAlias = tuple[float | str, ...]
# Of a quantised array: data, scales, global scale, format, block rows, block columns.
Parts: TypeAlias = tuple[Array, Array, Array | None, str, int, int]

ALL_DTYPES = _native.dtypes()
DTYPES = ALL_DTYPES[:3]  # The plain ones.
BLOCK_COLUMNS = dict(_native.formats())  # The usual block of each format is one row of so many.
_PART_NAMES = ("data", "scales", "global_scale")
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}


class InputSpec(NamedTuple):
    name: str
    optional: bool
    is_operand: bool  # Of a product, and so it may be quantised.


@dataclass(frozen=True)
class Schema:
    name: str
    inputs: tuple[InputSpec, ...]
    attributes: tuple[tuple[str, tuple[str, ...]], ...]  # Name, and its choices unless it is a number.
    second_name: str  # Of a second result, if there can be one. The two then come in a list.

    def arrays(self, inputs: Inputs, out: Array | None) -> list[tuple[str, Array]]:
        """The arrays that a call was given, by name. A quantised argument counts as its parts."""
        named = []
        arguments: tuple[Any, ...] = (*inputs, out)
        for name, argument in zip([*(spec.name for spec in self.inputs), "out"], arguments, strict=True):
            if hasattr(argument, "_parts"):
                named += [
                    (f"{name}.{part}", argument._parts[index]) for index, part in enumerate(_PART_NAMES)
                ]
            else:
                named.append((name, argument))
        return [(name, array) for name, array in named if array is not None]

    def named_attributes(self, attributes: Attributes) -> dict[str, Any]:
        return {name: value for (name, _), value in zip(self.attributes, attributes, strict=True)}

    def quantizes(self, attributes: Attributes) -> bool:
        named = self.named_attributes(attributes)
        return bool(
            named.get("quantize_input", "none") != "none" or named.get("out_format", "none") != "none"
        )


# An operation is passed around as its index here.
SCHEMAS = tuple(
    Schema(name, tuple(InputSpec(*spec) for spec in inputs), attributes, second_name)
    for name, inputs, attributes, second_name in _native.schemas()
)
INDEX_OF = {schema.name: index for index, schema in enumerate(SCHEMAS)}


def dtype_name(dtype: Any) -> str:
    """The usual name of a dtype, from a string or any framework's object. C++ checks that it is known."""
    text = str(dtype)
    if text.startswith("<class"):
        text = dtype.__name__
    text = text.rpartition(".")[2]
    return _SHORT_DTYPES.get(text, text)


def describe(shape: tuple[int, ...], dtype: str, device: str = "cpu", index: int = 0) -> tuple[Any, ...]:
    """An array with no memory, for checking and planning a call. It is dense, unless strides are appended."""
    return (shape, dtype, DLPACK_DEVICE_TYPES[device], index)
