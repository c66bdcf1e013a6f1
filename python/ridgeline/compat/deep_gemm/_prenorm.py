"""The GEMM of DeepSeek-V4's hyper-connections, which also gives each row's sum of squares for an RMSNorm."""

import torch

from ridgeline._ops import basic
from ridgeline._ops.options import options
from ridgeline._ops.schema import Array
from ridgeline.compat._arguments import check_shape, check_tensor, checked_integer
from ridgeline.compat.deep_gemm._launch import multiply
from ridgeline.compat.deep_gemm._settings import settings

__all__ = ["tf32_hc_prenorm_gemm"]

# DeepGEMM divides K among the splits in blocks of this size.
_BLOCK_K = 64


def tf32_hc_prenorm_gemm(a: Array, b: Array, d: Array, sqr_sum: Array, num_splits: int | None = None) -> None:
    """`d = a @ b.T` and `sqr_sum = a.square().sum(1)`, for a bfloat16 a and a float32 b.

    With `num_splits`, both results have a leading axis of partial sums over consecutive ranges of K.
    """
    name = "tf32_hc_prenorm_gemm"
    check_tensor(name, "a", a, (2,), (torch.bfloat16,))
    check_tensor(name, "b", b, (2,), (torch.float32,))
    (m, k), n = a.shape, len(b)
    check_shape(name, "b", b, (n, k))
    if k % _BLOCK_K:
        raise ValueError(f"{name}: a has {k} columns, but needs a multiple of {_BLOCK_K}")
    leading = () if num_splits is None else (checked_integer(name, "num_splits", num_splits, 1),)
    for label, result, shape in (("d", d, (m, n)), ("sqr_sum", sqr_sum, (m,))):
        check_tensor(name, label, result, dtypes=(torch.float32,))
        check_shape(name, label, result, (*leading, *shape))
    if settings.compile_only:
        return
    if num_splits is None:
        d, sqr_sum = d[None], sqr_sum[None]

    # The first `longer` splits have one block more, so the splits form two batches of equal sizes.
    blocks, longer = divmod(k // _BLOCK_K, len(d))
    for first, count, split_blocks in ((0, longer, blocks + 1), (longer, len(d) - longer, blocks)):
        if count == 0:
            continue
        start, size = first * (blocks + 1) * _BLOCK_K, split_blocks * _BLOCK_K
        x, weight = (
            operand.narrow(1, start, count * size).unflatten(1, (count, size)).transpose(0, 1)
            for operand in (a, b)
        )
        x = x.float()
        with options(allow_tf32=True):
            multiply(name, "nt", x, weight, d.narrow(0, first, count), None)
        basic.sum(x.square_(), 2, out=sqr_sum.narrow(0, first, count))
