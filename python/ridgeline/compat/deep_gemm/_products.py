"""DeepGEMM's dense GEMMs. Each writes `alpha * (a @ b)`, plus `c` if it is given, into `d`.

Engines make hundreds of these calls in a forward pass, so the usual ones build no view and no `Quantized`.
"""

from collections.abc import Callable, Sequence

from torch.compiler import is_dynamo_compiling

from ridgeline._frameworks import profiling
from ridgeline._native import try_torch_guessing
from ridgeline._ops.options import state
from ridgeline._ops.schema import Array
from ridgeline.compat._arguments import check_tensor, checked_sizes
from ridgeline.compat.deep_gemm._launch import (
    LAYOUTS,
    MATMUL,
    MATMUL_ATTRIBUTES,
    multiply,
    multiply_with_alpha,
)
from ridgeline.compat.deep_gemm._operands import (
    Pair,
    Recipe,
    check_scale_rows,
    granularities,
    operand_parts,
    scales_by_row,
    with_unit_scale,
)
from ridgeline.compat.deep_gemm._settings import settings
from ridgeline.compat.deep_gemm._uncovered import refuse

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp4_gemm_nt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
]


def _named(function: Callable[..., None], name: str) -> Callable[..., None]:
    function.__name__ = function.__qualname__ = name
    return function


def _scaled_gemm(family: str, layout: str) -> Callable[..., None]:
    name, a_k_first, b_k_first = f"{family}_{layout}", layout[0] == "t", layout[1] == "n"
    a_rows, a_columns = (128, 1) if a_k_first else (1, 128)
    attributes = MATMUL_ATTRIBUTES[layout]

    def gemm(
        a: Pair,
        b: Pair,
        d: Array,
        c: Array | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None:
        """`d = alpha * (a @ b) + c`, where a and b are `(data, scales)` in FP8 or FP4."""
        # This is the fast path. It is written inline, since each Python call or dtype check adds 1% of host
        # time.
        usual = (
            recipe is recipe_a is recipe_b is c is alpha is epilogue is None
            and type(a) is type(b) is tuple
            and d is not None
        )
        try:
            if usual:
                (a_data, a_scales), (b_data, b_scales) = a, b
        except ValueError:
            usual = False
        is_watched = is_dynamo_compiling() or profiling.torch_profiler._is_profiler_enabled
        if usual and not settings.compile_only and not is_watched:
            guessed = (
                (a_data, a_scales, None, "fp8_e4m3", a_rows, a_columns),
                (b_data, b_scales, None, "fp8_e4m3", 128, 128),
            )
            _, allow_tf32, num_sms, num_threads, kernel = state.values
            options = (settings.batch_invariant, allow_tf32, settings.num_sms or num_sms, num_threads, kernel)
            if try_torch_guessing(MATMUL, guessed, d, attributes, options) is not NotImplemented:
                return
        if epilogue is not None:
            refuse(name, "epilogue")
        of_a, of_b = granularities(name, recipe, recipe_a, recipe_b)
        left = operand_parts(name, "a", a, of_a, a_k_first)
        right = operand_parts(name, "b", b, of_b, b_k_first)
        if alpha is None:
            multiply(name, layout, left, right, d, c)
        else:
            multiply_with_alpha(name, layout, left, right, d, c, alpha)

    return _named(gemm, name)


def _plain_gemm(family: str, layout: str) -> Callable[..., None]:
    name, takes_fp8 = f"{family}_{layout}", family == "cublaslt_gemm"

    def gemm(
        a: Array,
        b: Array,
        d: Array,
        c: Array | None = None,
        compiled_dims: str = "",
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None:
        """`d = alpha * (a @ b) + c`."""
        if type(a) is tuple or type(b) is tuple:
            raise TypeError(f"{name}: a and b must be plain tensors; fp8_gemm_{layout} takes (data, scales)")
        if epilogue is not None:
            refuse(name, "epilogue")
        if takes_fp8:
            a, b = with_unit_scale(a), with_unit_scale(b)
        if alpha is None:
            multiply(name, layout, a, b, d, c)
        else:
            multiply_with_alpha(name, layout, a, b, d, c, alpha)

    return _named(gemm, name)


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = (_scaled_gemm("fp8_gemm", layout) for layout in LAYOUTS)
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = (
    _scaled_gemm("fp8_fp4_gemm", layout) for layout in LAYOUTS
)
fp4_gemm_nt = fp8_fp4_gemm_nt
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (
    _plain_gemm("bf16_gemm", layout) for layout in LAYOUTS
)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (
    _plain_gemm("cublaslt_gemm", layout) for layout in LAYOUTS
)


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Array,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` for heads of `left + right` columns, which d holds with `mid` untouched ones between."""
    name = "fp8_gemm_nt_skip_head_mid"
    left, mid, right = checked_sizes(name, "head_splits", head_splits, 3, least=0)
    of_a, of_b = granularities(name, recipe, None, None)
    x = operand_parts(name, "a", a, of_a, k_first=False)
    data, scales, _, format, rows, gran_k = operand_parts(name, "b", b, of_b, k_first=False)
    try:
        (m, _), (n, data_columns), (scale_rows, scale_columns) = x[0].shape, data.shape, scales.shape
        data_row_stride, data_column_stride = data.stride()
        scales_row_stride, scales_column_stride = scales.stride()
        d_row_stride, d_column_stride = d.stride()
    except (AttributeError, ValueError):
        for label, tensor in (("a's data", x[0]), ("b's data", data), ("b's scales", scales), ("d", d)):
            check_tensor(name, label, tensor, (2,))
        raise
    head = left + right
    if head == 0 or n == 0 or n % head:
        raise ValueError(f"{name}: b has {n} rows, but needs one or more whole heads of {left} + {right}")
    heads = n // head
    if d.shape != (needed := (m, n + heads * mid)):
        raise ValueError(f"{name}: d has shape {list(d.shape)}, but must be {list(needed)} for {heads} heads")
    if left % rows or right % rows or scale_rows * rows != n:
        check_scale_rows(name, "b", scales, n, rows, 0)
        scales, rows = scales_by_row(scales, n, rows, 0), 1
        scales_row_stride, scales_column_stride = scales.stride()

    # Each head is a matrix of a batch. Equal halves are a second batch axis, and so one launch.
    halves = 2 if left == right else 1
    data_strides = (head * data_row_stride, left * data_row_stride, data_row_stride, data_column_stride)
    scale_strides = (
        head // rows * scales_row_stride,
        left // rows * scales_row_stride,
        scales_row_stride,
        scales_column_stride,
    )
    d_strides = (
        (head + mid) * d_column_stride,
        (left + mid) * d_column_stride,
        d_row_stride,
        d_column_stride,
    )
    for half, width in enumerate((left,) if halves == 2 else (left, right)):
        if width == 0:
            continue
        if half == 1:
            data, scales, d = data[left:], scales[left // rows :], d[:, left + mid :]
        weight = (
            data.as_strided((heads, halves, width, data_columns), data_strides),
            scales.as_strided((heads, halves, width // rows, scale_columns), scale_strides),
            None,
            format,
            rows,
            gran_k,
        )
        multiply(name, "nt", x, weight, d.as_strided((heads, halves, m, width), d_strides), None)
