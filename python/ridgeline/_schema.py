"""The operations as C++ describes them, and the types that a call is made of."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from ridgeline import _native

Array: TypeAlias = Any
Inputs: TypeAlias = tuple[Array | None, ...]
Attributes: TypeAlias = tuple[float | str, ...]

DTYPES = ("float16", "bfloat16", "float32")
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}


@dataclass(frozen=True)
class Schema:
    name: str
    inputs: tuple[tuple[str, bool], ...]  # Name, and whether it is optional.
    attributes: tuple[tuple[str, tuple[str, ...]], ...]  # Name, and its choices unless it is a number.

    def arrays(self, inputs: Inputs, out: Array | None) -> list[tuple[str, Array]]:
        """The arrays that a call was given, by name."""
        names = [name for name, _ in self.inputs] + ["out"]
        return [(name, array) for name, array in zip(names, (*inputs, out), strict=True) if array is not None]

    def named_attributes(self, attributes: Attributes) -> dict[str, Any]:
        return {name: value for (name, _), value in zip(self.attributes, attributes, strict=True)}


# An operation is passed around as its index here.
SCHEMAS = tuple(Schema(*fields) for fields in _native.schemas())
INDEX_OF = {schema.name: index for index, schema in enumerate(SCHEMAS)}


def dtype_name(dtype: Any) -> str:
    """The usual name of a dtype, from a string or any framework's object. C++ checks that it is known."""
    text = str(dtype)
    if text.startswith("<class"):
        text = dtype.__name__
    text = text.rpartition(".")[2]
    return _SHORT_DTYPES.get(text, text)


def describe(shape: tuple[int, ...], dtype: str, device: str = "cpu", index: int = 0) -> tuple[Any, ...]:
    """A dense array with no memory, for checking and planning a call."""
    return (shape, dtype, DLPACK_DEVICE_TYPES[device], index)
