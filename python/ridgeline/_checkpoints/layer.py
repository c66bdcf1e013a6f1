"""A layer's tensors and a checkpoint's settings, with errors that name what is wrong."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ridgeline._frameworks import plain
from ridgeline._frameworks.arrays import checked_framework
from ridgeline._ops.schema import Array, dtype_name
from ridgeline._quantized import Block

Config = Mapping[str, Any]


def choice(config: Config, key: str, known: Collection[Any], default: Any = None) -> Any:
    """A setting that must be one of `known`. Text is compared in lower case."""
    given = default if config.get(key) is None else config[key]
    given = getattr(given, "value", given)
    value = given.lower() if isinstance(given, str) else given
    if value not in list(known):
        found = "is missing" if value is None else f"is {given!r}"
        raise ValueError(f"from_checkpoint: {key} {found}, but must be one of {', '.join(map(repr, known))}")
    return value


def block_length(key: str, value: Any) -> int:
    if not isinstance(value, int) or (value < 1 and value != -1):
        raise ValueError(f"from_checkpoint: {key} is {value!r}, but must be a positive integer, or -1")
    return value


def block_shape(key: str, value: Any) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"from_checkpoint: {key} is {value!r}, but must be two integers")
    return block_length(key, value[0]), block_length(key, value[1])


def block_count(size: int, block: int) -> int:
    return 1 if block == -1 else -(-size // block)


def nibbles_of(packed: Array) -> Array:
    """Unpacks the last axis into uint8 codes, the lowest bits first."""
    pairs = plain.reinterpreted(packed, "uint8")[..., None]
    return plain.joined((pairs & 15, pairs >> 4), -1).reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])


def paired(nibbles: Array) -> Array:
    return plain.dense(nibbles[..., ::2] | nibbles[..., 1::2] << 4)


def less_128(packed: Array) -> Array:
    """Unpacks the last axis into int8, from bytes that hold the value plus 128."""
    return plain.reinterpreted(plain.reinterpreted(packed, "uint8") ^ 128, "int8")


class Layer:
    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def take(
        self, name: str, dtypes: Sequence[str], shape: Sequence[int] | None = None, least_rank: int = 0
    ) -> Array:
        if name not in self._tensors:
            given = ", ".join(map(str, self._tensors)) or "none"
            raise ValueError(f"from_checkpoint: the tensor {name} is missing; those given are {given}")
        tensor = self._tensors[name]
        if checked_framework("from_checkpoint", name, tensor) == "torch":
            tensor = tensor.detach()
        if (dtype := dtype_name(tensor.dtype)) not in dtypes:
            raise TypeError(f"from_checkpoint: {name} is {dtype}, but must be {' or '.join(dtypes)}")
        if tensor.ndim < least_rank or (shape is not None and list(tensor.shape) != list(shape)):
            needed = f"have at least {least_rank} axes" if shape is None else f"be {list(shape)}"
            raise ValueError(f"from_checkpoint: {name} has shape {list(tensor.shape)}, but must {needed}")
        return tensor

    def take_for_blocks(self, name: str, dtypes: Sequence[str], shape: Sequence[int], block: Block) -> Array:
        """A tensor with an entry for each block of a weight of this shape. Axes of size 1 may be left out."""
        counts = [*shape[:-2], *map(block_count, shape[-2:], block)]
        tensor = self.take(name, dtypes)
        if [size for size in tensor.shape if size != 1] != [size for size in counts if size != 1]:
            self.take(name, dtypes, counts)
        return tensor.reshape(counts)
