"""DeepGEMM's casts to FP8 and FP4. Each returns `(data, scales)`."""

import itertools
import math
from collections.abc import Sequence

import torch

from ridgeline._ops.dispatch import call
from ridgeline._ops.quantize import dequantize
from ridgeline._ops.schema import INDEX_OF, Array
from ridgeline._quantized import Block, Quantized
from ridgeline.compat._arguments import check_tensor, checked_integer
from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm._packing import (
    FRACTION_BITS,
    SCALES_PER_WORD,
    pack_exponents,
    pack_nibbles,
    unpack_nibbles,
)

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

# DeepGEMM scales every block as if its largest magnitude were at least this.
_LEAST_MAGNITUDE = 1e-4
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_SIGN = 8
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    """The least multiple of y that is not below x."""
    return x + -x % y


def ceil_to_ue8m0(x: Array) -> Array:
    """Magnitudes rounded up to a power of two from 2^-126 to 2^127, as float32."""
    check_tensor("ceil_to_ue8m0", "x", x)
    bits = x.float().abs().nan_to_num(math.inf).clamp(2.0**-126, 2.0**127).view(torch.int32)
    fraction = (1 << FRACTION_BITS) - 1
    return ((bits + fraction) & ~fraction).view(torch.float32)


def pack_ue8m0_to_int(x: Array) -> Array:
    """Powers of two in float32, as their exponent bytes, four to an int32."""
    check_tensor("pack_ue8m0_to_int", "x", x, dtypes=(torch.float32,))
    if x.ndim == 0 or x.shape[-1] % SCALES_PER_WORD:
        raise ValueError(f"pack_ue8m0_to_int: x has shape {list(x.shape)}, but needs a multiple of 4 columns")
    words = pack_exponents(x, padding=1.0)
    if not torch.equal(unpack_ue8m0_from_int(words), x):
        raise ValueError("pack_ue8m0_to_int: x must hold only powers of two; see ceil_to_ue8m0")
    return words


def unpack_ue8m0_from_int(packed_sf: Array) -> Array:
    check_tensor("unpack_ue8m0_from_int", "packed_sf", packed_sf, dtypes=(torch.int32,))
    exponents = torch.stack([(packed_sf >> 8 * byte) & 0xFF for byte in range(SCALES_PER_WORD)], dim=-1)
    return (exponents.flatten(-2) << FRACTION_BITS).view(torch.float32)


def _check_cast(function: str, x: Array, gran_k: int, use_ue8m0: bool, packed: bool = False) -> None:
    check_tensor(function, "x", x, (2,), _PLAIN_DTYPES)
    checked_integer(function, "gran_k", gran_k, 1)
    if packed and not use_ue8m0:
        raise ValueError(f"{function}: use_packed_ue8m0 needs use_ue8m0")


def _to_fp8(x: Array, block: Block, use_ue8m0: bool, packed: bool = False) -> tuple[Array, Array]:
    scale_format = "ue8m0_packed" if packed else "ue8m0_float32" if use_ue8m0 else "float32"
    parts = call(INDEX_OF["quantize"], (x, None), None, ("fp8_e4m3", block, scale_format, _LEAST_MAGNITUDE))
    return parts[0], parts[1]


def per_token_cast_to_fp8(
    x: Array, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Array, Array]:
    """One scale for each `gran_k` values of a row."""
    _check_cast("per_token_cast_to_fp8", x, gran_k, use_ue8m0, use_packed_ue8m0)
    return _to_fp8(x, (1, gran_k), use_ue8m0, use_packed_ue8m0)


def per_channel_cast_to_fp8(x: Array, use_ue8m0: bool, gran_k: int = 128) -> tuple[Array, Array]:
    """One scale for each `gran_k` values of a column."""
    _check_cast("per_channel_cast_to_fp8", x, gran_k, use_ue8m0)
    return _to_fp8(x, (gran_k, 1), use_ue8m0)


def per_block_cast_to_fp8(x: Array, use_ue8m0: bool, gran_k: int = 128) -> tuple[Array, Array]:
    """One scale for each square of side `gran_k`."""
    _check_cast("per_block_cast_to_fp8", x, gran_k, use_ue8m0)
    return _to_fp8(x, (gran_k, gran_k), use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Array, dims: Sequence[int], use_ue8m0: bool) -> tuple[Array, Array]:
    """One scale for each index of the axes in `dims`. As in DeepGEMM, naming every axis gives one scale."""
    name = "per_custom_dims_cast_to_fp8"
    check_tensor(name, "x", x, dtypes=_PLAIN_DTYPES)
    kept = sorted({checked_integer(name, "an axis in dims", axis, 0, x.ndim - 1) for axis in dims})
    if len(kept) == x.ndim:
        kept = []
    front = list(range(len(kept)))
    moved = x.movedim(kept, front)
    scales_shape, rest = moved.shape[: len(kept)], moved.shape[len(kept) :]
    rows, scales = _to_fp8(moved.reshape(math.prod(scales_shape), math.prod(rest)), (1, -1), use_ue8m0)
    data = torch.empty_like(x, dtype=rows.dtype)
    data.movedim(kept, front).copy_(rows.view(moved.shape))
    return data, scales.view(scales_shape).squeeze()


def per_token_cast_to_fp4(
    x: Array, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Array, Array]:
    """E2M1 pairs as int8, with one scale for each `gran_k` values of a row.

    DeepGEMM rounds a tie to the smaller magnitude and has no negative zero, so this cannot be `quantize`.
    """
    _check_cast("per_token_cast_to_fp4", x, gran_k, use_ue8m0, use_packed_ue8m0)
    columns = x.shape[1]
    if columns % 2:
        raise ValueError(f"per_token_cast_to_fp4: x has {columns} columns, but needs an even number")
    padded = torch.nn.functional.pad(x.float(), (0, -columns % gran_k))
    blocks = padded.unflatten(1, (ceil_div(columns, gran_k), gran_k))
    scales = blocks.abs().amax(-1).clamp(min=_LEAST_MAGNITUDE) / _FP4_MAGNITUDES[-1]
    if use_ue8m0:
        scales = ceil_to_ue8m0(scales)
    scaled = (blocks * scales.reciprocal()[..., None]).flatten(1)[:, :columns]
    magnitudes = scaled.abs()
    codes = torch.zeros_like(scaled, dtype=torch.uint8)
    for below, above in itertools.pairwise(_FP4_MAGNITUDES):
        codes += magnitudes > (below + above) / 2
    codes = torch.where((scaled < 0) & (codes > 0), codes + _FP4_SIGN, codes)
    return pack_nibbles(codes), pack_exponents(scales, padding=1.0) if use_packed_ue8m0 else scales


def cast_back_from_fp4(packed: Array, sf: Array, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Array:
    """Dequantises to float32."""
    name = "cast_back_from_fp4"
    check_tensor(name, "packed", packed, (2,), (torch.int8, torch.uint8))
    check_tensor(name, "sf", sf, (2,), (torch.int32,) if use_packed_ue8m0 else _PLAIN_DTYPES)
    return dequantize(Quantized(packed, sf, "mxfp4", (1, gran_k)))


def cast_back_from_fp8(x_fp8: Array, sf: Array, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Array:
    """Dequantises what `per_token_cast_to_fp8` returns, to float32."""
    name = "cast_back_from_fp8"
    check_tensor(name, "x_fp8", x_fp8, (2,), (torch.float8_e4m3fn,))
    check_tensor(name, "sf", sf, (2,), (torch.int32,) if use_packed_ue8m0 else _PLAIN_DTYPES)
    return dequantize(Quantized(x_fp8, sf, "fp8_e4m3", (1, gran_k)))


def transpose_packed_fp4(a: Array) -> Array:
    """Transposes packed FP4 from `[M, N / 2]` to `[N, M / 2]`."""
    check_tensor("transpose_packed_fp4", "a", a, (2,), (torch.int8,))
    if a.shape[0] % 2:
        raise ValueError(f"transpose_packed_fp4: a has {a.shape[0]} rows, but needs an even number")
    return pack_nibbles(unpack_nibbles(a).T)


__getattr__ = _uncovered.module_getattr("deep_gemm.utils.math", ("transform_ue4m3_sf_into_required_layout",))
