"""vLLM's RMS norms, as the first choice among the providers of its operations."""

import dataclasses
from typing import Any

from torch import Tensor
from vllm import ir
from vllm.platforms import current_platform

from ridgeline._integrations.vllm import operators
from ridgeline._ops.schema import Array

PROVIDER = "ridgeline"


def _takes(x: Array, weight: Array | None, epsilon: float, variance_size: int | None = None) -> bool:
    """The norm of each head stays with vLLM's compiler, which fuses it with the rotation that follows."""
    return (
        variance_size is None
        and x.dim() == 2
        and x.stride(1) == 1
        and x.dtype in operators.HALF_DTYPES
        and (weight is None or weight.shape == x.shape[1:])
    )


def _takes_sum(
    x: Array, x_residual: Array, weight: Array | None, epsilon: float, variance_size: int | None = None
) -> bool:
    is_alike = x_residual.dtype == x.dtype and x_residual.dim() == 2 and x_residual.stride(1) == 1
    return is_alike and _takes(x, weight, epsilon, variance_size)


# vLLM requires these to have the parameters and annotations of its own.
def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return operators.rms_norm(x, weight, epsilon)


def _fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    normed, total = operators.add_rms_norm(x, x_residual, weight, epsilon)
    return normed, total


def install() -> None:
    ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_takes)(_rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_takes_sum)(_fused_add_rms_norm)
    platform = type(current_platform)
    usual = platform.get_default_ir_op_priority

    def get_default_ir_op_priority(vllm_config: Any) -> Any:
        order = usual(vllm_config)
        return dataclasses.replace(
            order, **{name: [PROVIDER, *getattr(order, name)] for name in ("rms_norm", "fused_add_rms_norm")}
        )

    platform.get_default_ir_op_priority = staticmethod(get_default_ir_op_priority)
