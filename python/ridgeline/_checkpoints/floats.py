"""The layouts of FP8 checkpoints, ModelOpt and gpt-oss."""

from ridgeline._checkpoints.layer import Config, Layer, block_shape, choice
from ridgeline._frameworks import plain
from ridgeline._ops.schema import DTYPES, Array, dtype_name
from ridgeline._quantized import Block, Format, Quantized

# A framework with no 8-bit floats has their bytes.
_FP8 = ("float8_e4m3fn", "float8_e5m2", "uint8")
_FP4 = ("uint8", "float4_e2m1fn_x2")
_UE8M0 = ("uint8", "float8_e8m0fnu")


def fp8_weight(layer: Layer, scale_name: str, block: Block) -> Quantized:
    data = layer.take("weight", _FP8, least_rank=2)
    scales = layer.take_for_blocks(scale_name, (*DTYPES, *_UE8M0), data.shape, block)
    format: Format = "fp8_e5m2" if dtype_name(data.dtype) == "float8_e5m2" else "fp8_e4m3"
    # fp32 scales are the fastest.
    return Quantized(
        data, plain.cast(scales, "float32") if dtype_name(scales.dtype) in DTYPES else scales, format, block
    )


def fp4_weight(layer: Layer, data_name: str, format: Format, global_scale: Array | None = None) -> Quantized:
    data = layer.take(data_name, _FP4, least_rank=2)
    dtypes, length = (("float8_e4m3fn", "uint8"), 16) if format == "nvfp4" else (_UE8M0, 32)
    scales = layer.take_for_blocks(
        "weight_scale", dtypes, [*data.shape[:-1], 2 * data.shape[-1]], (1, length)
    )
    return Quantized(data, scales, format, global_scale=global_scale)


def global_scale_of(layer: Layer, name: str, data_name: str) -> Array:
    shape = layer.take(data_name, _FP4, least_rank=2).shape
    return plain.cast(layer.take_for_blocks(name, DTYPES, shape, (-1, -1)), "float32").reshape(shape[:-2])


def _by_row_or_tensor(layer: Layer, scale_name: str) -> Quantized:
    matrices = layer.take("weight", _FP8, least_rank=2).shape[:-2]
    counts = [size for size in layer.take(scale_name, (*DTYPES, *_UE8M0)).shape if size != 1]
    return fp8_weight(
        layer, scale_name, (-1, -1) if counts == [size for size in matrices if size != 1] else (1, -1)
    )


def read_fp8(layer: Layer, config: Config) -> Quantized:
    """Both names of the scale multiply."""
    block = config.get("weight_block_size")
    usual, other = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
    name = other if other in layer and usual not in layer else usual
    return (
        fp8_weight(layer, name, block_shape("weight_block_size", block))
        if block
        else _by_row_or_tensor(layer, name)
    )


def read_modelopt(layer: Layer, config: Config) -> Quantized:
    algorithm = choice(config, "quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"))
    if "pre_quant_scale" in layer:
        raise ValueError(
            "from_checkpoint: the tensor pre_quant_scale scales x, so a weight alone cannot hold it"
        )
    if "nvfp4" not in algorithm:
        return _by_row_or_tensor(layer, "weight_scale")
    return fp4_weight(layer, "weight", "nvfp4", global_scale_of(layer, "weight_scale_2", "weight"))


def read_mxfp4(layer: Layer, _config: Config) -> Quantized:
    """gpt-oss's tensors are NAME_blocks and NAME_scales, or only `blocks` and `scales`."""
    names = [name for name in layer.names if name.endswith("blocks")]
    if len(names) > 1:
        raise ValueError(f"from_checkpoint: {' and '.join(names)} are different weights; pass one of them")
    name = names[0] if names else "blocks"
    blocks = layer.take(name, _FP4, least_rank=3)
    layer.take(name, _FP4, [*blocks.shape[:-1], 16])
    scales = layer.take(name.removesuffix("blocks") + "scales", _UE8M0, blocks.shape[:-1])
    return Quantized(blocks.reshape(*blocks.shape[:-2], 16 * blocks.shape[-2]), scales, "mxfp4")
