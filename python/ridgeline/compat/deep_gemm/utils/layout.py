"""The layouts that DeepGEMM wants its scales in. The GEMMs here read scales in any strides."""

from collections.abc import Sequence

import torch

from ridgeline._ops.schema import Array
from ridgeline.compat._arguments import check_tensor, checked_integer, checked_sizes
from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm._packing import SCALES_PER_WORD, pack_exponents
from ridgeline.compat.deep_gemm._settings import HOPPER_GROUP_ALIGNMENT, settings
from ridgeline.compat.deep_gemm.utils.math import align, ceil_div

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

_TMA_ALIGNMENT_BYTES = 16


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """x elements, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ValueError(f"get_tma_aligned_size: element_size is {element_size!r}, but must divide 16")
    return align(x, _TMA_ALIGNMENT_BYTES // element_size)


def _column_major(scales: Array) -> Array:
    rows, columns = scales.shape[-2:]
    pitch = get_tma_aligned_size(rows, scales.element_size())
    strides = (pitch * columns, 1, pitch)[-scales.ndim :]
    if scales.stride() == strides:
        return scales
    return scales.new_empty_strided(scales.shape, strides).copy_(scales)


def get_mn_major_tma_aligned_tensor(sf: Array) -> Array:
    """Returns the scales with each column contiguous and aligned. They are copied only if they must be."""
    check_tensor("get_mn_major_tma_aligned_tensor", "sf", sf, (2, 3), (torch.float32,))
    return _column_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Array, psum_layout: Array | None = None) -> Array:
    """Returns the scales' exponents, four to an int32, with each column contiguous and aligned.

    Every row is packed, so `psum_layout`, which names rows that may be skipped, is not read.
    """
    check_tensor("get_mn_major_tma_aligned_packed_ue8m0_tensor", "sf", sf, (2, 3), (torch.float32,))
    return _column_major(pack_exponents(sf, padding=0.0))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Array,
    grouped_layout: Array,
    ks_cpu: Sequence[int],
    gran_k: int,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
) -> Array:
    """Packs the exponents of scales `[sum of K / gran_k, MN]` along K. Each group starts a new word."""
    name = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
    if use_psum_layout:
        _uncovered.refuse(name, "use_psum_layout, which is for Blackwell,")
    check_tensor(name, "sf", sf, (2,), (torch.float32,))
    check_tensor(name, "grouped_layout", grouped_layout, (1,))
    ks = checked_sizes(name, "ks_cpu", ks_cpu, len(grouped_layout), least=0)
    blocks = [ceil_div(block_k, checked_integer(name, "gran_k", gran_k, 1)) for block_k in ks]
    if not blocks or sum(blocks) != len(sf):
        raise ValueError(
            f"{name}: sf has {len(sf)} rows, but ks_cpu needs {sum(blocks)}, in one group or more"
        )
    return torch.cat(
        [pack_exponents(group.T, padding=0.0).T for group in sf.split(blocks) if len(group)] or [sf.int()]
    )


def transform_sf_into_required_layout(
    sf: Array,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Array | None = None,
) -> Array:
    """As on Hopper: scales by row become column-major, others stay as they are, and no value changes.

    `recipe` is a GEMM's three sizes if `is_sfa` says which operand is meant, or else one operand's two.
    """
    name = "transform_sf_into_required_layout"
    if is_sfa is None:
        rows, block_k = checked_sizes(name, "recipe (without is_sfa)", recipe, 2)
    else:
        a_rows, b_rows, block_k = checked_sizes(name, "recipe (with is_sfa)", recipe, 3)
        rows = a_rows if is_sfa else b_rows
    check_tensor(name, "sf", sf, dtypes=(torch.float32, torch.int32))
    if sf.dtype == torch.int32:
        rows, block_k = 1, block_k * SCALES_PER_WORD
    needed = [*([] if num_groups is None else [num_groups]), ceil_div(mn, rows), ceil_div(k, block_k)]
    if list(sf.shape) != needed:
        raise ValueError(f"{name}: sf has shape {list(sf.shape)}, but must be {needed} for recipe {recipe}")
    return _column_major(sf) if rows == 1 else sf


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Sets the multiple at which each group starts, in the contiguous layouts."""
    settings.group_alignment = checked_integer(
        "set_mk_alignment_for_contiguous_layout", "alignment", alignment, 1
    )


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.group_alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return HOPPER_GROUP_ALIGNMENT


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout

__getattr__ = _uncovered.module_getattr("deep_gemm.utils.layout")
