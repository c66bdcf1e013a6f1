"""Quantised arrays in NumPy alone: sampling them, dequantising them, and what `quantize` must give."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import ridgeline as rl
from harness.placement import Placed
from ridgeline._frameworks.ndarray import NUMPY_DTYPES

VALUE_TYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}
E4M3 = "float8_e4m3fn"


@dataclass(frozen=True)
class Scheme:
    format: str = "fp8_e4m3"
    block: tuple = (1, 128)
    scales: str = "float32"  # The dtype of the scales.
    global_scale: bool = False
    zeros: bool = False

    def __repr__(self):
        third = ":global" * self.global_scale + ":zeros" * self.zeros
        return f"{self.format}:{self.block[0]}x{self.block[1]}:{self.scales}{third}"

    @property
    def fp4(self):
        return "fp4" in self.format

    @property
    def integer(self):
        return self.format.startswith("int")

    @property
    def packed_axis(self):
        return -2 if self.block[1] == 1 and self.block[0] != 1 else -1

    def blocks(self, shape):
        """Each of the last two axes, with the size of a block along it."""
        sizes = zip((-1, -2)[: len(shape)], self.block[::-1], strict=False)
        return [(axis, max(shape[axis], 1) if block == -1 else block) for axis, block in sizes]

    def scales_shape(self, shape):
        counts = list(shape)
        for axis, block in self.blocks(shape):
            counts[axis] = 1 if self.block[axis] == -1 else -(-shape[axis] // block)
        return tuple(counts)

    def expand(self, scales, shape):
        for axis, block in self.blocks(shape):
            scales = np.take(scales, np.arange(shape[axis]) // block, axis)
        return scales


ROWS = Scheme()
BLOCKS = Scheme(block=(128, 128))
MXFP4 = Scheme("mxfp4", (1, 32), "uint8")
NVFP4 = Scheme("nvfp4", (1, 16), E4M3, global_scale=True)
INT4 = Scheme("int4", (1, 128), "bfloat16")
AWQ = Scheme("int4", (1, 32), "float16", zeros=True)
INT8 = Scheme("int8", (1, 64), "bfloat16", zeros=True)


def multiplies_in_fp8(*storages):
    """FP8 tensor cores multiply FP8 by FP8 or by 4-bit weights."""
    return all(isinstance(one, Scheme) for one in storages) and not all(one.fp4 for one in storages)


def _pack(codes, axis, per_element, padding=0):
    codes = np.moveaxis(codes, axis, -1)
    codes = np.pad(
        codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_element)], constant_values=padding
    )
    bits = 4 if per_element == 2 else 8
    words = sum(codes[..., i::per_element].astype(np.uint32) << bits * i for i in range(per_element))
    return np.moveaxis(words.astype(np.uint8 if per_element == 2 else np.int32), -1, axis)


def stored_data(values, scheme):
    """Converts values of the format's own dtype into the stored bytes."""
    if scheme.integer:
        return _pack(values + 8, scheme.packed_axis, 2) if scheme.format == "int4" else values.astype(np.int8)
    codes = values.view(np.uint8)
    return _pack(codes, scheme.packed_axis, 2) if scheme.fp4 else codes


def stored_scales(scales, scheme):
    if scheme.scales not in ("uint8", "int32", "float8_e8m0fnu"):
        return scales.astype(NUMPY_DTYPES[scheme.scales])
    codes = scales.astype(np.float32).astype(ml_dtypes.float8_e8m0fnu)
    if scheme.scales == "int32":
        return _pack(codes.view(np.uint8), scheme.packed_axis, 4, padding=127)
    return codes.view(NUMPY_DTYPES[scheme.scales])


class PlacedQuantized:
    """Like Placed, for all of the parts. FP8 data goes in as bytes, which every framework has."""

    def __init__(self, backend, scheme, parts, layout="dense", scales_layout="dense", written=False):
        if scheme.scales.startswith("float8") and not backend.has_float8:
            pytest.skip("this framework has no 8-bit floats")
        self.parts = [
            Placed(backend, part.shape, part.dtype.name, part_layout, None if written else part)
            for part, part_layout in zip(
                parts, (layout, scales_layout, scales_layout if scheme.integer else "dense"), strict=False
            )
        ]
        data, scales, third = (*(part.array for part in self.parts), None)[:3]
        named = {"zeros" if scheme.integer else "global_scale": third}
        self.array = rl.Quantized(data, scales, scheme.format, scheme.block, **named)

    def assert_unchanged(self):
        for part in self.parts:
            part.assert_unchanged()


def _sample_integers(random, shape, scheme, integers, scale):
    """The scales have so few digits that every real value is exact in bfloat16."""
    half, counts = 8 if scheme.format == "int4" else 128, scheme.scales_shape(shape)
    values, zeros = random.integers(-half, half, shape), random.integers(-half, half, counts) * scheme.zeros
    scales = 2.0 ** random.integers(-2, 2, counts)
    if not integers:
        digits = random.integers(8, 16, counts) / 8 if half == 8 else 1
        scales *= digits * 2.0 ** np.round(np.log2(scale / half))
    parts = [stored_data(values, scheme), stored_scales(scales, scheme)]
    if scheme.zeros:
        parts.append((zeros + 8).astype(np.uint8) if half == 8 else zeros.astype(np.int8))
    return parts, (values - scheme.expand(zeros, shape)) * scheme.expand(scales, shape)


def sample(random, shape, scheme, integers, scale=1.0):
    """Returns the parts, and the dequantised values. With `integers`, accumulation is exact."""
    if scheme.integer:
        return _sample_integers(random, shape, scheme, integers, scale)
    values = random.integers(-3, 4, shape) if integers else random.normal(size=shape) * 2
    values = np.clip(values, -6, 6).astype(VALUE_TYPES[scheme.format])
    counts = scheme.scales_shape(shape)
    scales = 2.0 ** random.integers(-2, 2, counts)
    if not integers:
        scales *= 2.0 ** np.round(np.log2(scale))
        if "float" in scheme.scales and "e8m0" not in scheme.scales:
            scales = (
                (scales * random.uniform(0.5, 1, counts)).astype(NUMPY_DTYPES[scheme.scales]).astype(float)
            )
    parts = [stored_data(values, scheme), stored_scales(scales, scheme)]
    real = values.astype(float) * scheme.expand(scales, shape)
    if scheme.global_scale:
        factors = (0.5, 2) if integers else (0.7, 1.3)
        parts.append(np.asarray(random.choice(factors, shape[:-2]), np.float32))
        real = real * parts[-1].reshape(shape[:-2] + (1,) * len(shape[-2:]))
    return parts, real


def _block_maxima(magnitudes, scheme):
    if magnitudes.size == 0:
        return np.zeros(scheme.scales_shape(magnitudes.shape), np.float32)
    for axis, block in scheme.blocks(magnitudes.shape):
        magnitudes = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[axis], block), axis)
    return np.where(np.isfinite(magnitudes), magnitudes, np.float32(np.nan))


@np.errstate(all="ignore")
def quantized_parts(x, scheme, power_of_two=False):
    """Quantises x in fp32, as docs/quantization.md defines it."""
    x = x.astype(np.float32)
    largest = np.float32(
        {"int4": 7, "int8": 127}.get(scheme.format) or ml_dtypes.finfo(VALUE_TYPES[scheme.format]).max
    )
    scales = _block_maxima(np.abs(x), scheme) / largest
    whole = np.float32(1)
    if scheme.global_scale:
        whole = _block_maxima(np.abs(x), Scheme(block=(-1, -1))) / (largest * np.float32(448))
        whole = np.maximum(whole, np.float32(2.0**-117))
        scales = np.minimum(scales / whole, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    if scheme.scales in ("float16", "bfloat16"):
        scales = scales.astype(NUMPY_DTYPES[scheme.scales]).astype(np.float32)
    least = -9 if scheme.global_scale else -24 if scheme.scales == "float16" else -126
    scales = np.maximum(scales, np.float32(2.0**least))
    if power_of_two or scheme.scales in ("uint8", "int32"):
        scales = (2 ** np.ceil(np.log2(scales.astype(float)))).astype(np.float32)
    multipliers = scheme.expand(np.float32(1) / (scales * whole), x.shape)
    is_valid = np.isfinite(scheme.expand(scales, x.shape))
    values = np.where(is_valid, np.clip(x * multipliers, -largest, largest), np.float32(0))
    values = np.rint(values).astype(int) if scheme.integer else values.astype(VALUE_TYPES[scheme.format])
    parts = [stored_data(values, scheme), stored_scales(scales, scheme)]
    return [*parts, whole.reshape(x.shape[:-2])] if scheme.global_scale else parts
