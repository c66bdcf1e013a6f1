"""DeepGEMM's einsum contractions, each computed as a GEMM on permuted views."""

from collections.abc import Collection
from typing import Any

from ridgeline._ops.schema import Array
from ridgeline.compat._arguments import check_tensor
from ridgeline.compat.deep_gemm._launch import multiply
from ridgeline.compat.deep_gemm._operands import Pair, Recipe, checked_pair, granularities, operand_parts
from ridgeline.compat.deep_gemm._uncovered import refuse

__all__ = ["einsum", "fp8_einsum"]

_SUM_OVER_BATCH = "bmk,bnk->mn"
# The permutations of a, b and d that turn each expression into a batched nt GEMM.
_BATCHED = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}


def _check_expression(function: str, expr: Any, known: Collection[str]) -> None:
    if not isinstance(expr, str) or expr not in known:
        raise ValueError(f"{function}: expr is {expr!r}, but must be one of {', '.join(map(repr, known))}")


def _permuted(function: str, name: str, tensor: Array, axes: tuple[int, ...]) -> Array:
    check_tensor(function, name, tensor, (3,))
    return tensor.permute(axes)


def _multiply_batch(function: str, expr: str, a: Any, b: Any, d: Array, c: Array | None) -> None:
    axes = _BATCHED[expr][2]
    addend = None if c is None else _permuted(function, "c", c, axes)
    multiply(function, "nt", a, b, _permuted(function, "d", d, axes), addend)


def einsum(
    expr: str,
    a: Array,
    b: Array,
    d: Array,
    c: Array | None = None,
    use_cublaslt: bool = False,
    epilogue: object = None,
) -> None:
    """`d = torch.einsum(expr, a, b) + c`, for one of four expressions."""
    _check_expression("einsum", expr, (*_BATCHED, _SUM_OVER_BATCH))
    if epilogue is not None:
        refuse("einsum", "epilogue")
    if expr != _SUM_OVER_BATCH:
        of_a, of_b, _ = _BATCHED[expr]
        left, right = _permuted("einsum", "a", a, of_a), _permuted("einsum", "b", b, of_b)
        return _multiply_batch("einsum", expr, left, right, d, c)
    left, right = _permuted("einsum", "a", a, (1, 0, 2)), _permuted("einsum", "b", b, (1, 0, 2))
    if left.shape[1:] != right.shape[1:]:
        raise ValueError(f"einsum: b has shape {list(b.shape)}, but must be [{len(a)}, N, {a.shape[2]}]")
    # The batch becomes part of K, which copies both.
    return multiply("einsum", "nt", left.flatten(1), right.flatten(1), d, c)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Array,
    c: Array | None = None,
    recipe: Recipe = (1, 128, 128),
    epilogue: object = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`einsum` on `(data, scales)` pairs, whose scales have their axes in the same order as their data."""
    name = "fp8_einsum"
    _check_expression(name, expr, _BATCHED)
    if epilogue is not None:
        refuse(name, "epilogue")
    if use_128x4_sfd_layout or isinstance(d, tuple | list):
        refuse(
            name, "an FP8 result with scales (a pair as d, or use_128x4_sfd_layout), which is for Blackwell,"
        )
    operands = []
    for label, pair, axes, granularity in zip(
        "ab", (a, b), _BATCHED[expr], granularities(name, recipe, None, None), strict=False
    ):
        views = [_permuted(name, label, part, axes) for part in checked_pair(name, label, pair)]
        operands.append(operand_parts(name, label, views, granularity, k_first=False))
    _multiply_batch(name, expr, operands[0], operands[1], d, c)
