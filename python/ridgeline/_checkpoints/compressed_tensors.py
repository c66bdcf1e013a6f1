"""The layouts of compressed-tensors, which llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

from ridgeline._checkpoints.floats import fp4_weight, fp8_weight, global_scale_of
from ridgeline._checkpoints.integers import integer_weight, sorted_by_group
from ridgeline._checkpoints.layer import (
    Config,
    Layer,
    block_count,
    block_length,
    block_shape,
    choice,
    less_128,
    nibbles_of,
    paired,
)
from ridgeline._frameworks import plain
from ridgeline._ops.schema import DTYPES, Array
from ridgeline._quantized import Block, Quantized

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def _block_of(scheme: Config) -> Block:
    strategy = choice(scheme, "strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy == "block":
        return block_shape("block_structure", scheme.get("block_structure"))
    if strategy.endswith("group"):
        return 1, block_length("group_size", scheme.get("group_size"))
    return (1, -1) if strategy == "channel" else (-1, -1)


def _codes_of(values: Array, bits: int) -> Array:
    """From signed values, one in each byte."""
    return plain.cast(values + 8, "uint8") if bits == 4 else values


def _read_integers(layer: Layer, scheme: Config, bits: int) -> Quantized:
    block, unpack = _block_of(scheme), nibbles_of if bits == 4 else less_128
    is_packed = "weight" not in layer or "weight_packed" in layer
    if is_packed:
        shape = layer.take("weight_shape", ("int64", "int32")).reshape(-1).tolist()
        if len(shape) < 2:
            raise ValueError(f"from_checkpoint: weight_shape is {shape}, but must have at least two sizes")
        words = layer.take("weight_packed", ("int32",), [*shape[:-1], block_count(shape[-1], 32 // bits)])
        data = (plain.reinterpreted(words, "uint8") if bits == 4 else less_128(words))[
            ..., : shape[-1] * bits // 8
        ]
    else:
        values = layer.take("weight", ("int8",), least_rank=2)
        shape, data = list(values.shape), _codes_of(values, bits)
    if bits == 4 and shape[-1] % 2:
        raise ValueError(f"from_checkpoint: the weight has shape {shape}, but 4 bits need an even K")
    if bits == 4 and not is_packed:
        data = paired(data)

    scales, zeros = layer.take_for_blocks("weight_scale", DTYPES, shape, block), None
    if not scheme.get("symmetric", True):
        if is_packed and block[0] == 1:
            counts = [*shape[:-2], block_count(shape[-2], 32 // bits), scales.shape[-1]]
            words = layer.take("weight_zero_point", ("int32",), counts)
            zeros = unpack(words.swapaxes(-1, -2))[..., : shape[-2]].swapaxes(-1, -2)
        else:
            zeros = _codes_of(layer.take_for_blocks("weight_zero_point", ("int8",), shape, block), bits)
    weight = integer_weight(data, scales, zeros, "int4" if bits == 4 else "int8", block)
    is_scattered = str(getattr(scheme.get("actorder"), "value", scheme.get("actorder"))) in (
        "group",
        "dynamic",
        "True",
    )
    return (
        sorted_by_group(weight, layer, "weight_g_idx") if is_scattered or "weight_g_idx" in layer else weight
    )


def _read_scheme(layer: Layer, scheme: Config) -> Quantized:
    bits = choice(scheme, "num_bits", (4, 8))
    if choice(scheme, "type", ("int", "float"), "int") == "int":
        return _read_integers(layer, scheme, bits)
    choice(scheme, "symmetric", (True,), True)
    if bits == 8:
        return fp8_weight(layer, "weight_scale", _block_of(scheme))
    if choice(scheme, "group_size", (16, 32)) == 32:
        return fp4_weight(layer, "weight_packed", "mxfp4")
    # This tool's global scale divides.
    return fp4_weight(
        layer, "weight_packed", "nvfp4", 1 / global_scale_of(layer, "weight_global_scale", "weight_packed")
    )


def _refuse_rotated_inputs(config: Config) -> None:
    for name, group in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(step.get("location") in ("input", "output") for step in group.get("apply", ())):
            raise ValueError(
                f"from_checkpoint: transform_config's {name} rotates activations, which no weight can hold"
            )


def read_compressed_tensors(layer: Layer, config: Config) -> Quantized:
    """A checkpoint may have several schemes, by names of layers. The one that the tensors fit is taken."""
    choice(config, "format", _FORMATS, "mixed-precision")
    _refuse_rotated_inputs(config)
    groups = config.get("config_groups") or {}
    schemes = {
        name: group["weights"]
        for name, group in groups.items()
        if isinstance(group, Mapping) and group.get("weights")
    }
    if not schemes:
        raise ValueError("from_checkpoint: config_groups is missing, or has no group that quantises weights")
    fitting: dict[Any, Quantized] = {}
    errors = {}
    for name, scheme in schemes.items():
        try:
            weight = _read_scheme(layer, scheme)
            fitting[weight.format, weight.block, weight.zeros is not None] = weight
        except (TypeError, ValueError) as error:
            errors[name] = error
    if len(schemes) == 1 and errors:
        raise next(iter(errors.values()))
    if not fitting:
        reasons = "; ".join(f"for {name}, {str(error).partition(': ')[2]}" for name, error in errors.items())
        raise ValueError(f"from_checkpoint: the tensors fit none of config_groups: {reasons}")
    if len({kind[:2] for kind in fitting}) > 1:
        names = " and ".join(name for name in schemes if name not in errors)
        raise ValueError(
            f"from_checkpoint: the tensors fit {names}; leave only this layer's in config_groups"
        )
    # A symmetric scheme also fits a layer that has zero points.
    return fitting[max(fitting)]
