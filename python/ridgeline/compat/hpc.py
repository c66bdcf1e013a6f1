"""HPC-Ops' grouped FP8 GEMMs and fused MoE, for PyTorch tensors on any device: see docs/hpc.md."""

from typing import Any

import torch

# Lets the extension take PyTorch's tensors directly from the first call on.
import ridgeline._frameworks.torch.operators  # noqa: F401
from ridgeline._ops.dispatch import call
from ridgeline._ops.grouped import moe_attributes
from ridgeline._ops.schema import INDEX_OF, Array
from ridgeline._quantized import Quantized, from_parts
from ridgeline.compat._arguments import check_tensor, checked_integer

__all__ = [
    "fuse_moe",
    "fuse_moe_blockwise",
    "fuse_moe_blockwise_fp8",
    "fuse_moe_pertensor_fp8",
    "group_gemm_blockwise_fp8",
    "group_gemm_fp8",
    "group_gemm_pertensor_fp8",
    "reformat_x_scale",
]

_GROUPED_MATMUL, _MOE = INDEX_OF["grouped_matmul"], INDEX_OF["moe"]
_FP8, _INDICES = (torch.float8_e4m3fn,), (torch.int32, torch.int64)
_BLOCK = 128
# Each pair is a limit on the average group size, and the tile height to which HPC-Ops pads each group's
# scales up to that limit.
_TILE_HEIGHTS = ((8, 8), (16, 16), (32, 32), (48, 48), (64, 64), (96, 48), (128, 32), (144, 48))
_TALLEST_TILE = 64


def _tile_height(function: str, average: Any) -> int:
    average = checked_integer(function, "num_seq_per_group_avg", average, 0)
    return next((height for most, height in _TILE_HEIGHTS if average <= most), _TALLEST_TILE)


def _scaled_by_matrix(function: str, name: str, weight: Array, scales: Array) -> Quantized:
    check_tensor(function, name, weight, (3,), _FP8)
    return from_parts((weight, scales, None, "fp8_e4m3", -1, -1))


def _scaled_by_block(function: str, name: str, weight: Array, scales: Array) -> Quantized:
    """Drops the padding of the scales, each row of which HPC-Ops pads to a multiple of four."""
    check_tensor(function, name, weight, (3,), _FP8)
    check_tensor(function, f"{name}'s scales", scales, (3,))
    blocks = -(-weight.shape[2] // _BLOCK)
    unpadded = scales if scales.shape[2] == blocks else scales[:, :, :blocks]
    return from_parts((weight, unpadded, None, "fp8_e4m3", _BLOCK, _BLOCK))


def _group_gemm(
    function: str,
    operands: tuple[Array, Quantized],
    seqlens: Array,
    cu_seqlens: Array,
    output: Array | None,
    x_scale: Array | None = None,
    tile_height: int = 1,
) -> Array:
    check_tensor(function, "x", operands[0], (2,), _FP8)
    check_tensor(function, "cu_seqlens", cu_seqlens, (1,), _INDICES)
    inputs = (*operands, cu_seqlens[:-1], seqlens, x_scale)
    return call(_GROUPED_MATMUL, inputs, output, ("auto", "starts", tile_height, 0))


def group_gemm_pertensor_fp8(
    x: Array,
    weight: Array,
    seqlens: Array,
    cu_seqlens: Array,
    y_scale: Array,
    num_seq_per_group_avg: int = 32,
    output: Array | None = None,
    tma_desc: Array | None = None,
    task_map_workspace: Array | None = None,
) -> Array:
    """`x[rows] @ weight[g].T * y_scale[g]`, for the `seqlens[g]` rows from `cu_seqlens[g]` on."""
    name = "group_gemm_pertensor_fp8"
    return _group_gemm(
        name, (x, _scaled_by_matrix(name, "weight", weight, y_scale)), seqlens, cu_seqlens, output
    )


group_gemm_fp8 = group_gemm_pertensor_fp8


def group_gemm_blockwise_fp8(
    x: Array,
    weight: Array,
    seqlens: Array,
    cu_seqlens: Array,
    x_scale: Array,
    w_scale: Array,
    num_seq_per_group_avg: int = 32,
    output: Array | None = None,
    tma_desc: Array | None = None,
    task_map_workspace: Array | None = None,
) -> Array:
    """A grouped GEMM with 1x128 and 128x128 scales. `num_seq_per_group_avg` decides how `x_scale` is read."""
    name = "group_gemm_blockwise_fp8"
    check_tensor(name, "x_scale", x_scale, (2,))
    operands = (x, _scaled_by_block(name, "weight", weight, w_scale))
    height = _tile_height(name, num_seq_per_group_avg)
    return _group_gemm(name, operands, seqlens, cu_seqlens, output, x_scale, height)


def reformat_x_scale(
    x_scale: Array, seqlens: Array, cu_seqlens: Array, num_seq_per_group_avg: int, output: Array | None = None
) -> Array:
    """Converts `[groups * capacity, K / 128]` to what `group_gemm_blockwise_fp8` reads. Padding becomes 0."""
    name = "reformat_x_scale"
    check_tensor(name, "x_scale", x_scale, (2,))
    check_tensor(name, "seqlens", seqlens, (1,), _INDICES)
    check_tensor(name, "cu_seqlens", cu_seqlens, (1,), _INDICES)
    (rows, blocks), groups, height = x_scale.shape, len(seqlens), _tile_height(name, num_seq_per_group_avg)
    if groups == 0 or rows == 0 or rows % groups or len(cu_seqlens) < groups:
        raise ValueError(
            f"{name}: x_scale has {rows} rows and cu_seqlens {len(cu_seqlens)} values, but each of the "
            f"{groups} groups needs as many rows as the others, and a start"
        )
    columns = groups * (-(-rows // groups // height) * height)
    if output is not None:
        check_tensor(name, "output", output, (2,))
        if output.shape[0] != blocks or output.shape[1] < columns:
            raise ValueError(
                f"{name}: output has shape {list(output.shape)}, but needs [{blocks}, {columns}]"
            )
        columns = output.shape[1]

    padded = (seqlens + height - 1) // height * height
    ends, column = padded.cumsum(0), torch.arange(columns, device=x_scale.device)
    group = torch.searchsorted(ends, column, right=True).clamp_(max=groups - 1)
    row = column - (ends - padded)[group]
    scales = x_scale.T[:, (cu_seqlens[group] + row).clamp_(0, rows - 1)]
    result = torch.where(row < seqlens[group], scales, 0)
    return result.contiguous() if output is None else output.copy_(result)


def _moe_attributes(function: str, weight: Array, rank_ep: Any, all_experts: Any, format: str | None) -> Any:
    first = checked_integer(function, "rank_ep", rank_ep, 0) * len(weight)
    all_experts = checked_integer(function, "num_expert_total", all_experts, 1)
    return moe_attributes("swiglu", "first", None, format, first, all_experts)


def fuse_moe(
    x: Array,
    gate_up_weight: Array,
    down_weight: Array,
    gate_up_scale: Array,
    down_scale: Array,
    act_and_mul_scale: Array,
    topk_ids: Array,
    topk_scale: Array,
    rank_ep: int,
    num_expert_total: int,
    use_bf16_mul: bool = True,
    shared_output: Array | None = None,
    output: Array | None = None,
) -> Array:
    """An MoE layer with one scale for each matrix.

    The hidden layer is rounded to FP8 after `act_and_mul_scale`.
    """
    name = "fuse_moe"
    check_tensor(name, "x", x, (2,), _FP8)
    check_tensor(name, "act_and_mul_scale", act_and_mul_scale)
    gate_up = _scaled_by_matrix(name, "gate_up_weight", gate_up_weight, gate_up_scale)
    down = _scaled_by_matrix(name, "down_weight", down_weight, down_scale)
    inputs = (x, gate_up, down, topk_ids, topk_scale, None, None, shared_output, act_and_mul_scale, None)
    return call(_MOE, inputs, output, _moe_attributes(name, down_weight, rank_ep, num_expert_total, None))


def fuse_moe_blockwise(
    x: Array,
    x_scale: Array,
    gate_up_weight: Array,
    gate_up_weight_scale: Array,
    down_weight: Array,
    down_weight_scale: Array,
    topk_ids: Array,
    topk_scale: Array,
    rank_ep: int,
    num_expert_total: int,
    shared_output: Array | None = None,
    output: Array | None = None,
) -> Array:
    """An MoE layer with 1x128 scales for x and the hidden layer, and 128x128 scales for the weights."""
    name = "fuse_moe_blockwise"
    check_tensor(name, "x", x, (2,), _FP8)
    tokens = from_parts((x, x_scale, None, "fp8_e4m3", 1, _BLOCK))
    gate_up = _scaled_by_block(name, "gate_up_weight", gate_up_weight, gate_up_weight_scale)
    down = _scaled_by_block(name, "down_weight", down_weight, down_weight_scale)
    inputs = (tokens, gate_up, down, topk_ids, topk_scale, None, None, shared_output, None, None)
    return call(
        _MOE, inputs, output, _moe_attributes(name, down_weight, rank_ep, num_expert_total, "fp8_e4m3")
    )


fuse_moe_pertensor_fp8 = fuse_moe
fuse_moe_blockwise_fp8 = fuse_moe_blockwise


def __getattr__(name: str) -> Any:
    raise AttributeError(f"hpc.{name} is not covered by ridgeline.compat.hpc")
