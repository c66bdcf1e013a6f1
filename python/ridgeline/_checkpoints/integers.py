"""The layouts of GPTQ and AWQ."""

from ridgeline._checkpoints.layer import (
    Config,
    Layer,
    block_count,
    block_length,
    choice,
    less_128,
    nibbles_of,
    paired,
)
from ridgeline._frameworks import plain
from ridgeline._ops.schema import DTYPES, Array
from ridgeline._quantized import Format, Quantized
from ridgeline._reordered import with_column_order

_WORDS = ("int32",)
_INDICES = ("int32", "int64")
# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def integer_weight(
    data: Array, scales: Array, zeros: Array | None, format: Format, block: tuple[int, int]
) -> Quantized:
    """Drops zero points that all have the usual value, since kernels are faster without them."""
    if zeros is not None and bool((zeros == (8 if format == "int4" else 0)).all()):
        zeros = None
    if format == "int4" and block[0] != 1:
        # A 4-bit block lies within one row.
        rows = [0 if block[0] == -1 else row // block[0] for row in range(data.shape[-2])]
        index = (..., plain.indices_beside(data, rows), slice(None))
        scales, zeros, block = scales[index], None if zeros is None else zeros[index], (1, block[1])
    return Quantized(data, scales, format, block, zeros=zeros)


def sorted_by_group(weight: Quantized, layer: Layer, name: str) -> Quantized:
    """The tensor `name` gives the group of each of the weight's columns."""
    length, group = weight.shape[-1], weight.block[1]
    groups = layer.take(name, _INDICES, [length]).tolist()
    in_order = [0 if group == -1 else column // group for column in range(length)]
    if groups == in_order:
        return weight
    if sorted(groups) != in_order:
        raise ValueError(f"from_checkpoint: {name} must give each of the groups {group} columns")
    order = plain.indices_beside(weight.data, sorted(range(length), key=groups.__getitem__))
    data = paired(nibbles_of(weight.data)[..., order]) if weight.format == "int4" else weight.data[..., order]
    format: Format = "int4" if weight.format == "int4" else "int8"
    return with_column_order(
        Quantized(plain.dense(data), weight.scales, format, weight.block, zeros=weight.zeros), order
    )


def _matrix(layer: Layer, name: str, dtypes: tuple[str, ...]) -> Array:
    tensor = layer.take(name, dtypes, least_rank=2)
    return layer.take(name, dtypes, tensor.shape[-2:])


def read_gptq(layer: Layer, config: Config) -> Quantized:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = choice(config, key, ("gptq", "gptq_v2"), "gptq")
    words = _matrix(layer, "qweight", _WORDS)
    rows = words.shape[1]
    # `dynamic` gives some layers other settings, by names that are not known here, so the shapes must tell.
    if config.get("dynamic"):
        groups, zero_words = _matrix(layer, "qzeros", _WORDS).shape
        bits = 32 * zero_words // max(rows, 1)
        config = {**config, "bits": bits, "group_size": words.shape[0] * 32 // max(bits * groups, 1)}
    bits, group = choice(config, "bits", (4, 8)), block_length("group_size", config.get("group_size"))
    groups = block_count(words.shape[0] * 32 // bits, group)
    scales = layer.take("scales", DTYPES, [groups, rows])
    zeros = layer.take("qzeros", _WORDS, [groups, block_count(rows, 32 // bits)])
    if version == "gptq":
        # This version subtracts 1 from every zero point of a word at once, so a 0 borrows from its neighbour.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    if bits == 4:
        data, zeros = plain.reinterpreted(words.T, "uint8"), nibbles_of(zeros)
    else:
        data, zeros = less_128(words.T), less_128(zeros)
    weight = integer_weight(data, scales.T, zeros[:, :rows].T, "int4" if bits == 4 else "int8", (1, group))
    return sorted_by_group(weight, layer, "g_idx") if "g_idx" in layer or config.get("desc_act") else weight


def _awq_codes(words: Array) -> Array:
    nibbles = nibbles_of(words).reshape(*words.shape, 8)
    return (
        nibbles[..., plain.indices_beside(words, _AWQ_NIBBLES)].reshape(words.shape[0], 8 * words.shape[1]).T
    )


def read_awq(layer: Layer, config: Config) -> Quantized:
    choice(config, "version" if config.get("version") else "format", ("gemm",), "gemm")
    choice(config, "bits" if "bits" in config else "w_bit", (4,))
    group = block_length("group_size", config.get("group_size", config.get("q_group_size")))
    words = _matrix(layer, "qweight", _WORDS)
    length, groups = words.shape[0], block_count(words.shape[0], group)
    if length % 2:
        raise ValueError(f"from_checkpoint: qweight has {length} rows, but must have an even number")
    scales = layer.take("scales", DTYPES, [groups, 8 * words.shape[1]])
    has_zeros = "qzeros" in layer or config.get("zero_point", True)
    zeros = _awq_codes(layer.take("qzeros", _WORDS, [groups, words.shape[1]])) if has_zeros else None
    return integer_weight(paired(_awq_codes(words)), scales.T, zeros, "int4", (1, group))
