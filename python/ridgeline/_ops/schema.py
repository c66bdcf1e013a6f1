"""The operations as C++ describes them, and the types that a call is made of."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ridgeline import _native

Array: TypeAlias = Any
Inputs: TypeAlias = tuple[Array | None, ...]
Attributes: TypeAlias = tuple[float | str | tuple[int, ...], ...]
# Of a quantised array: data, scales, global scale or zero points, format, block rows, block columns.
Parts: TypeAlias = tuple[Array, Array, Array | None, str, int, int]

ALL_DTYPES = _native.dtypes()
DTYPES = ALL_DTYPES[:3]  # The plain ones.
BLOCK_COLUMNS = dict(_native.formats())  # The usual block of each format is one row of so many.
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "webgpu": 15}


# These mirror the structs of src/dispatch/schema.h, which explains each field.
class InputSpec(NamedTuple):
    name: str
    optional: bool
    quantizable: bool
    written: bool
    autocast: bool
    derived_from: str


class AttributeSpec(NamedTuple):
    name: str
    type: str  # As PyTorch's schemas spell it: float, int, bool, str or int[].
    choices: tuple[str, ...]


class ResultSpec(NamedTuple):
    name: str
    required: bool
    format_attribute: str
    block_attribute: str


@dataclass(frozen=True)
class Schema:
    name: str
    inputs: tuple[InputSpec, ...]
    attributes: tuple[AttributeSpec, ...]
    results: tuple[ResultSpec, ...]
    preparable: bool

    def arrays(self, inputs: Inputs, out: Array | None) -> list[tuple[str, Array]]:
        """The arrays that a call was given, by name. A quantised argument counts as its parts."""
        named = []
        arguments: tuple[Any, ...] = (*inputs, out)
        for name, argument in zip([*(spec.name for spec in self.inputs), "out"], arguments, strict=True):
            if hasattr(argument, "_parts"):
                parts = ("data", "scales", third_part_name(argument._parts[3]))
                named += [(f"{name}.{part}", argument._parts[index]) for index, part in enumerate(parts)]
            else:
                named.append((name, argument))
        return [(name, array) for name, array in named if array is not None]

    def written(self, inputs: Inputs, out: Array | None) -> list[tuple[str, Array]]:
        """Those of `arrays` that the call writes."""
        given = zip(self.inputs, inputs, strict=True)
        return self.arrays(tuple([argument if spec.written else None for spec, argument in given]), out)

    def named_attributes(self, attributes: Attributes) -> dict[str, Any]:
        return {spec.name: value for spec, value in zip(self.attributes, attributes, strict=True)}

    def quantizes(self, attributes: Attributes) -> bool:
        """Whether an attribute names a format to quantise to."""
        return any(isinstance(value, str) and value in BLOCK_COLUMNS for value in attributes)


# An operation is passed around as its index here.
SCHEMAS = tuple(
    Schema(
        name,
        tuple(InputSpec(*spec) for spec in inputs),
        tuple(AttributeSpec(*spec) for spec in attributes),
        tuple(ResultSpec(*spec) for spec in results),
        preparable,
    )
    for name, inputs, attributes, results, preparable in _native.schemas()
)
INDEX_OF = {schema.name: index for index, schema in enumerate(SCHEMAS)}


def third_part_name(format: str) -> str:
    return "zeros" if format.startswith("int") else "global_scale"


def dtype_name(dtype: Any) -> str:
    """The usual name of a dtype, from a string or any framework's object. C++ checks that it is known."""
    text = str(dtype)
    if text.startswith("<class"):
        text = dtype.__name__
    text = text.rpartition(".")[2]
    return _SHORT_DTYPES.get(text, text)


def dtype_choice(dtype: Any) -> str:
    """The value of an `out_dtype` attribute."""
    return "auto" if dtype is None else dtype_name(dtype)


def describe(shape: tuple[int, ...], dtype: str, device: str = "cpu", index: int = 0) -> tuple[Any, ...]:
    """An array with no memory, for checking and planning a call. It is dense, unless strides are appended."""
    return (shape, dtype, DLPACK_DEVICE_TYPES[device], index)
