"""Packs several small values into one element along the last axis, with the first in the lowest bits."""

import torch

from ridgeline._ops.schema import Array

SCALES_PER_WORD = 4
FRACTION_BITS = 23  # The mantissa bits of a float32.


def pack_exponents(scales: Array, padding: float) -> Array:
    """Packs the exponent bytes of float32 scales into int32.

    `padding` is the scale that fills the last word.
    """
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % SCALES_PER_WORD), value=padding)
    exponents = (padded.view(torch.int32) >> FRACTION_BITS).to(torch.uint8)
    words = exponents.new_empty((*padded.shape[:-1], padded.shape[-1] // SCALES_PER_WORD), dtype=torch.int32)
    words.view(torch.uint8).copy_(exponents)
    return words


def pack_nibbles(codes: Array) -> Array:
    """Packs pairs of 4-bit codes, given as uint8, into int8."""
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).contiguous().view(torch.int8)


def unpack_nibbles(pairs: Array) -> Array:
    unsigned = pairs.view(torch.uint8)
    return torch.stack((unsigned % 16, unsigned // 16), dim=-1).flatten(-2)
