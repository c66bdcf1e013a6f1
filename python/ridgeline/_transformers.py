"""`attention` as an implementation for Hugging Face transformers."""

from typing import Any

from ridgeline._attention import attention
from ridgeline._schema import Array

_NAME = "ridgeline"


def _forward(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Array | None = None,
    position_bias: Array | None = None,
    **_: Any,
) -> tuple[Array, None]:
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask has the causal pattern and any window in it. It is left out only where the first query stands at
    # the first key, or a single one sees them all.
    is_causal = is_causal and attention_mask is None and query.shape[2] > 1
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if position_bias is not None:
        if mask is not None and not mask.is_floating_point():
            mask = position_bias.new_zeros(()).where(mask, float("-inf"))
        mask = position_bias if mask is None else position_bias + mask
    result = attention(
        query,
        key,
        value,
        mask,
        is_causal=is_causal,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
    )
    return result.transpose(1, 2).contiguous(), None


def register(interface: Any) -> None:
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    interface.register(_NAME, _forward)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
