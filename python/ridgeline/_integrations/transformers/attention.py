"""`attention` as an implementation for Hugging Face transformers."""

from types import ModuleType
from typing import Any

from ridgeline._integrations.transformers.models import (
    NAME,
    declares_causality,
    inspect_models,
    may_omit_causal_mask,
)
from ridgeline._ops.attention import attention
from ridgeline._ops.schema import Array

# Models pass on every keyword of their own call. These cannot change what attention returns.
_HARMLESS = frozenset(
    {
        # The mask already expresses these.
        "sliding_window",
        "position_ids",
        "cache_position",
        # These are for FlashAttention's kernels.
        "max_length_q",
        "max_length_k",
        "max_seqlen",
        "deterministic",
        # These are for other layers, the loss or the model's output.
        "input_ids",
        "inputs_embeds",
        "position_embeddings",
        "cache_params",
        "image_sizes",
        "grid_thw",
        "second_per_grid_ts",
        "interpolate_pos_encoding",
        "seq_idx",
        "token_type_ids",
        "mm_token_type_ids",
        "use_cache",
        "labels",
        "shift_labels",
        "num_items_in_batch",
        "logits_to_keep",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
    }
)


def _refusal(module: Any, reason: str) -> ValueError:
    return ValueError(
        f'ridgeline cannot run {type(module).__name__}: {reason}. Use attn_implementation="eager"'
    )


def check_keywords(module: Any, keywords: dict[str, Any], masked: bool) -> None:
    for name, value in keywords.items():
        if value is None or name in _HARMLESS:
            continue
        if name == "output_attentions":
            if value:
                raise _refusal(
                    module, "output_attentions=True needs weights that a fused kernel never stores"
                )
        elif name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            if not masked and len(value) > 2:
                raise _refusal(
                    module,
                    f"{name} describes packed sequences, but no mask separates them "
                    "(transformers makes one from position_ids with use_cache=False)",
                )
        else:
            raise _refusal(module, f"it passes the keyword {name}, which may change the result")


def _keep_selected(mask: Array | None, indices: Array, keys: int) -> Array:
    """Hides every key that is not in `indices`, which is `[batch, queries, k]` or has a head axis too."""
    import torch

    if indices.ndim == 3:
        indices = indices[:, None]
    # Unused entries are negative, and go to an extra column.
    columns = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    selected = (
        indices.new_zeros((*indices.shape[:-1], keys + 1)).bool().scatter(-1, columns, True)[..., :keys]
    )
    if mask is None:
        return selected
    return mask.where(selected, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask & selected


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
    sinks: Array | None = None,
    position_bias: Array | None = None,
    indices: Array | None = None,
    **keywords: Any,
) -> tuple[Array, None]:
    check_keywords(module, keywords, attention_mask is not None)
    if dropout and module.training:
        raise _refusal(module, f"it is in training mode with an attention dropout of {dropout}")

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask has the causal pattern and any window in it. It is left out only where the first query stands at
    # the first key, or a single one sees them all.
    is_causal = is_causal and attention_mask is None and declares_causality(module) and query.shape[2] > 1
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if indices is not None:
        mask = _keep_selected(mask, indices, key.shape[2])
    if position_bias is not None:
        if mask is not None and not mask.is_floating_point():
            mask = position_bias.new_zeros(()).where(mask, float("-inf"))
        mask = position_bias if mask is None else position_bias + mask
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()

    result = attention(
        query,
        key,
        value,
        mask,
        is_causal=is_causal,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        return_lse=sinks is not None,
    )
    if sinks is not None:
        # The kernel takes one sink for each head, as in `s_aux`. One for each query rescales the result.
        result, lse = result
        result = (result * (lse[..., None] - sinks).sigmoid()).to(result.dtype)
    return result.transpose(1, 2).contiguous(), None


def register(modeling_utils: ModuleType) -> None:
    import torch
    from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask

    def make_mask(*arguments: Any, config: Any = None, **keywords: Any) -> Array | None:
        """Eager attention's additive mask, or None for a plain causal one that the model can do without.

        A boolean mask would not do: some models compute with the mask, and some read the result of a query
        that sees no key.
        """
        if not may_omit_causal_mask(config):
            return eager_mask(*arguments, config=config, **keywords)
        mask = sdpa_mask(*arguments, config=config, **keywords)
        if mask is None:
            return None
        dtype = keywords.get("dtype", torch.float32)
        return mask.new_zeros((), dtype=dtype).where(mask, torch.finfo(dtype).min)

    modeling_utils.AttentionInterface.register(NAME, _forward)
    AttentionMaskInterface.register(NAME, make_mask)
    inspect_models(modeling_utils.PreTrainedModel)
