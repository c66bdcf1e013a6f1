"""DeepGEMM's M-grouped GEMMs.

Rows of `d` that are in no group keep their values, unless they share an aligned block with a group's rows.
Those get whatever their rows of `a` produce.
"""

from typing import Any

import torch

from ridgeline._ops.schema import INDEX_OF, Array
from ridgeline.compat._arguments import check_tensor
from ridgeline.compat.deep_gemm._launch import launch
from ridgeline.compat.deep_gemm._operands import Pair, Recipe, granularities, operand_parts, transposed_parts
from ridgeline.compat.deep_gemm._settings import settings
from ridgeline.compat.deep_gemm._signals import BLOCK_M, THRESHOLD, set_signals, signals_by_group
from ridgeline.compat.deep_gemm._uncovered import refuse

__all__ = [
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

_GROUPED_MATMUL = INDEX_OF["grouped_matmul"]
_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _contiguous(
    function: str,
    a: Any,
    b: Any,
    d: Array,
    groups: Array,
    use_psum_layout: bool,
    expected_m: int | None = None,
) -> None:
    layout = "aligned_ends" if use_psum_layout else "row_ids"
    attributes = ("auto", layout, settings.group_alignment, expected_m or 0)
    launch(function, _GROUPED_MATMUL, (a, b, groups, None, None), d, attributes)


def _masked(function: str, a: Any, b: Any, d: Array, masked_m: Array, expected_m: int) -> None:
    launch(function, _GROUPED_MATMUL, (a, b, masked_m, None, None), d, ("auto", "sizes", 1, expected_m))


def _scaled(function: str, a: Pair, b: Pair, recipes: tuple[Recipe, ...], b_k_first: bool) -> tuple[Any, Any]:
    of_a, of_b = granularities(function, *recipes)
    right = operand_parts(function, "b", b, of_b, b_k_first)
    return (
        operand_parts(function, "a", a, of_a, k_first=False),
        transposed_parts(function, "b", right) if b_k_first else right,
    )


def _plain(function: str, a: Array, b: Array) -> tuple[Array, Array]:
    check_tensor(function, "a", a, dtypes=_PLAIN_DTYPES)
    check_tensor(function, "b", b, (3,))
    return a, b


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Array,
    grouped_layout: Array,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    """`d[rows] = a[rows] @ b[g].T`. `grouped_layout` has each row's group, or else where each group ends."""
    name = "m_grouped_fp8_fp4_gemm_nt_contiguous"
    if epilogue is not None:
        refuse(name, "epilogue")
    _contiguous(
        name,
        *_scaled(name, a, b, (recipe, recipe_a, recipe_b), False),
        d,
        grouped_layout,
        use_psum_layout,
        expected_m_for_psum_layout,
    )


def m_grouped_fp8_fp4_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Array,
    grouped_layout: Array,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: object = None,
) -> None:
    """The nn form of the contiguous grouped GEMM, in which b is `[groups, K, N]`."""
    name = "m_grouped_fp8_fp4_gemm_nn_contiguous"
    if epilogue is not None:
        refuse(name, "epilogue")
    _contiguous(
        name, *_scaled(name, a, b, (recipe, recipe_a, recipe_b), True), d, grouped_layout, use_psum_layout
    )


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Array,
    masked_m: Array,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    epilogue: object = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Array | None = None,
) -> tuple[int, int] | None:
    """`d[g, :m] = a[g, :m] @ b[g].T`, where m is `masked_m[g]`.

    With `enable_overlap` it returns `(block_m, threshold)`, and an element of `signal` becomes `threshold`
    once its `block_m` rows are stored. `max_block_n` steers DeepGEMM's choice of tiles, and has no effect.
    """
    name = "m_grouped_fp8_fp4_gemm_nt_masked"
    if epilogue is not None:
        refuse(name, "epilogue")
    signals = signals_by_group(name, signal, d) if enable_overlap else None
    _masked(name, *_scaled(name, a, b, (recipe, recipe_a, recipe_b), False), d, masked_m, expected_m)
    if signals is None:
        return None
    if not settings.compile_only:
        set_signals(signals, masked_m)
    return BLOCK_M, THRESHOLD


def m_grouped_bf16_gemm_nt_contiguous(
    a: Array,
    b: Array,
    d: Array,
    grouped_layout: Array,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    name = "m_grouped_bf16_gemm_nt_contiguous"
    if epilogue is not None:
        refuse(name, "epilogue")
    _contiguous(name, *_plain(name, a, b), d, grouped_layout, use_psum_layout, expected_m_for_psum_layout)


def m_grouped_bf16_gemm_nn_contiguous(
    a: Array,
    b: Array,
    d: Array,
    grouped_layout: Array,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: object = None,
) -> None:
    name = "m_grouped_bf16_gemm_nn_contiguous"
    if epilogue is not None:
        refuse(name, "epilogue")
    _plain(name, a, b)
    _contiguous(name, a, b.mT, d, grouped_layout, use_psum_layout)


def m_grouped_bf16_gemm_nt_masked(
    a: Array,
    b: Array,
    d: Array,
    masked_m: Array,
    expected_m: int,
    compiled_dims: str = "",
    epilogue: object = None,
) -> None:
    name = "m_grouped_bf16_gemm_nt_masked"
    if epilogue is not None:
        refuse(name, "epilogue")
    _masked(name, *_plain(name, a, b), d, masked_m, expected_m)


m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
