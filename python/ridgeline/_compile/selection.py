"""Whether ridgeline takes an operation. Where it does not, the node keeps the reason for the report."""

import functools
from typing import Any

import torch

from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    hint,
    is_aten,
    is_random,
    is_tensor,
    operator_of,
    tensors_of,
    value_of,
)
from ridgeline._compile.views import base_of, is_view
from ridgeline._ops.devices import devices
from ridgeline._ops.schema import DTYPES, dtype_name

ATTENTIONS = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
_LIBRARY_CALLS = (
    *ATTENTIONS,
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.dot, aten._int_mm),
    *(aten._addmm_activation, aten._grouped_mm, aten._scaled_grouped_mm, aten._scaled_mm, aten._scaled_mm_v2),
    *(
        aten.convolution,
        aten._convolution,
        aten._native_multi_head_attention,
        aten._transformer_encoder_layer_fwd,
    ),
    *(
        aten._flash_attention_forward,
        aten._efficient_attention_forward,
        torch.ops.higher_order.flex_attention,
    ),
)
_NORMS = (aten.native_group_norm, aten.native_layer_norm, aten._fused_rms_norm)


@functools.cache
def _architectures() -> dict[str, str]:
    return {device.label: device.architecture for device in devices() if not device.unusable_because}


def leave(node: Node, reason: str) -> bool:
    """Records why the node is left to PyTorch. It returns False, for `takes` and its like to return."""
    node.meta["left_because"] = reason
    return False


def why_left(node: Node) -> str:
    """Returns why the node was left to PyTorch, or "" if ridgeline has no such operation."""
    usual = (
        "ridgeline has no kernel for this form of it" if operator_of(node) in _LIBRARY_CALLS + _NORMS else ""
    )
    return str(node.meta.get("left_because", usual))


def is_fusible(node: Node) -> bool:
    """Whether Inductor would generate code for the node, and so could fuse it with its neighbours."""
    return bool(
        is_aten(node)
        and tensors_of(node)
        and not (is_view(node) or is_random(node) or calls(node, *_LIBRARY_CALLS, aten.sort, aten.topk))
    )


def is_fusible_work(node: Node) -> bool:
    """Leaves out a concatenation of new results, since our kernels can write straight into that."""
    is_joining = calls(node, aten.cat) and all(
        base_of(part).op == "call_function" and hint(value_of(part).numel()) > 0 for part in node.args[0]
    )
    return is_fusible(node) and not is_joining


def _refusal(function: Any, settings: dict[str, Any]) -> str:
    """Tries the call on meta tensors with the example's sizes. Returns the error, or "" if there is none."""

    def without_memory(node: Node) -> Any:
        value = value_of(node)
        return torch.empty([hint(size) for size in value.shape], dtype=value.dtype, device="meta")

    try:
        function(**torch.fx.node.map_arg(settings, without_memory))
    except (TypeError, ValueError) as error:
        return f"ridgeline refuses it: {error}"
    return ""


def takes(node: Node, function: Any, settings: dict[str, Any], *plain: Node, multiplies: bool = True) -> bool:
    """Whether that call can replace the node, and has a fast kernel. `plain` are its unquantised arrays."""
    given: list[Any] = []
    torch.fx.node.map_arg(settings, lambda argument: given.append(value_of(argument)))
    if not all(map(torch.is_tensor, given)):
        return leave(node, "one of its settings changes from call to call")
    device = given[0].device
    architecture = _architectures().get(str(device))
    dtypes = [value_of(operand).dtype for operand in plain if is_tensor(operand)]
    if architecture is None:
        return leave(node, f"ridgeline cannot use {device}")
    if any(tensor.device != device or tensor.layout != torch.strided for tensor in given):
        return leave(node, "its tensors are not all dense and on one device")
    if any(dtype_name(dtype) not in DTYPES for dtype in dtypes):
        return leave(node, "its tensors are not all float16, bfloat16 or float32")
    if any(
        isinstance(size, torch.SymInt) and size.node.hint is None for each in given for size in each.shape
    ):
        return leave(node, "its sizes depend on data")
    if multiplies and device.type == "cuda" and (architecture != "sm_90" or torch.float32 in dtypes):
        return leave(node, "on a GPU, ridgeline's matmuls are fast only in 16 bits or fewer on Hopper")
    refusal = _refusal(function, settings)
    return not refusal or leave(node, refusal)
