"""DeepGEMM's K-grouped GEMMs, as used for a weight's gradient. Each group is one dense GEMM."""

from collections.abc import Callable, Sequence
from typing import Any

from ridgeline._ops.schema import Array, Parts
from ridgeline.compat._arguments import check_shape, check_tensor, checked_sizes
from ridgeline.compat.deep_gemm._launch import multiply
from ridgeline.compat.deep_gemm._operands import Pair, Recipe, granularities, operand_parts
from ridgeline.compat.deep_gemm._uncovered import refuse
from ridgeline.compat.deep_gemm.utils.math import ceil_div

__all__ = [
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
]


def _group_ks(
    function: str, d: Array, c: Array | None, ks_cpu: Any, use_psum_layout: bool, epilogue: object
) -> tuple[int, ...]:
    if use_psum_layout:
        refuse(function, "use_psum_layout, which is for Blackwell,")
    if epilogue is not None:
        refuse(function, "epilogue")
    check_tensor(function, "d", d, (3,))
    if c is not None:
        check_tensor(function, "c", c)
        check_shape(function, "c", c, d.shape)
    return checked_sizes(function, "ks_cpu", ks_cpu, len(d), least=0)


def _multiply_each(function: str, layout: str, a: Sequence[Any], b: Sequence[Any], d: Array, c: Any) -> None:
    for group, operands in enumerate(zip(a, b, strict=True)):
        multiply(function, layout, *operands, d[group], None if c is None else c[group])


def _scaled_groups(
    function: str,
    name: str,
    pair: Pair,
    granularity: tuple[int, ...],
    rows: int,
    ks: tuple[int, ...],
    k_first: bool,
) -> list[Parts]:
    data, scales, _, format, *block = operand_parts(function, name, pair, granularity, k_first)
    blocks = [ceil_div(k, granularity[1]) for k in ks]
    scale_rows = ceil_div(rows, granularity[0])
    if k_first:
        check_shape(function, f"{name}'s data", data, (sum(ks), rows))
        check_shape(function, f"{name}'s scales", scales, (sum(blocks), scale_rows))
        matrices = data.split(ks)
    else:
        check_shape(function, f"{name}'s data", data, (sum(ks) * rows,))
        check_shape(function, f"{name}'s scales", scales, (scale_rows, sum(blocks)))
        flat = data.split([k * rows for k in ks])
        matrices = [part.view(rows, k) for part, k in zip(flat, ks, strict=True)]
    groups = zip(matrices, scales.split(blocks, 0 if k_first else 1), strict=True)
    return [(matrix, its_scales, None, format, block[0], block[1]) for matrix, its_scales in groups]


def _scaled_gemm(layout: str) -> Callable[..., None]:
    name = f"k_grouped_fp8_gemm_{layout}_contiguous"

    def gemm(
        a: Pair,
        b: Pair,
        d: Array,
        ks_cpu: Sequence[int],
        grouped_layout: Array,
        c: Array | None = None,
        recipe: Recipe = (1, 1, 128),
        compiled_dims: str = "",
        use_psum_layout: bool = False,
        *,
        epilogue: object = None,
    ) -> None:
        """`d[g] = a_g @ b_g + c[g]`. In nt, a's data is flat: the `[M, K_g]` matrices one after another."""
        ks = _group_ks(name, d, c, ks_cpu, use_psum_layout, epilogue)
        of_a, of_b = granularities(name, recipe, None, None)
        left = _scaled_groups(name, "a", a, of_a, d.shape[1], ks, layout == "tn")
        right = _scaled_groups(name, "b", b, of_b, d.shape[2], ks, layout == "tn")
        _multiply_each(name, layout, left, right, d, c)

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


k_grouped_fp8_gemm_nt_contiguous, k_grouped_fp8_gemm_tn_contiguous = map(_scaled_gemm, ("nt", "tn"))


def k_grouped_bf16_gemm_tn_contiguous(
    a: Array,
    b: Array,
    d: Array,
    ks_cpu: Sequence[int],
    grouped_layout: Array,
    c: Array | None = None,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    *,
    epilogue: object = None,
) -> None:
    """`d[g] = a_g.T @ b_g + c[g]`, where the groups are consecutive ranges of a's and b's rows."""
    name = "k_grouped_bf16_gemm_tn_contiguous"
    ks = _group_ks(name, d, c, ks_cpu, use_psum_layout, epilogue)
    check_shape(name, "a", a, (sum(ks), d.shape[1]))
    check_shape(name, "b", b, (sum(ks), d.shape[2]))
    _multiply_each(name, "tn", a.split(ks), b.split(ks), d, c)
