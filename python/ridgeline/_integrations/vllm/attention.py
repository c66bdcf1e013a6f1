"""Attention over vLLM's paged cache, and the write to that cache.

These classes stand in for FlashAttention's wherever vLLM would choose those. They keep its cache and its
metadata, so any layer or batch that ridgeline does not take can still go to FlashAttention.
"""

from typing import Any

from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import flash_attn

import ridgeline
from ridgeline._integrations.vllm import report
from ridgeline._integrations.vllm.operators import plain
from ridgeline._ops.schema import Array

# Fields of the metadata that ask for masks other than a window.
_MASKS = ("mm_prefix_range_tensor", "mm_prefix_query_range_tensor", "rswa_prefix_lens")


def _is_power_of_two(size: int) -> bool:
    return size & (size - 1) == 0


class RidgelineAttentionImpl(flash_attn.FlashAttentionImpl):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        refusals = {
            "it has no cache of its own tokens": self.attn_type != AttentionType.DECODER,
            "its cache is quantised": self.kv_cache_dtype not in ("auto", "float16", "bfloat16"),
            "it has ALiBi": self.alibi_slopes is not None,
            "its heads are larger than 256": self.head_size > 256,
            "its cache is split among devices": self.total_cp_world_size > 1,
        }
        self.refusal = next((reason for reason, applies in refusals.items() if applies), None)
        if self.refusal is not None:
            report.leave("an attention layer", self.refusal)

    def _caches(self, kv_cache: Array) -> tuple[Array, Array]:
        """vLLM's is `[pages, heads, page_size, 2 * head_dim]`."""
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return keys, values

    def do_kv_cache_update(
        self, layer: Any, key: Array, value: Array, kv_cache: Array, slot_mapping: Array
    ) -> None:
        if self.refusal is not None:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        # A CUDA graph pads the keys beyond the slots.
        key, value = key[: len(slot_mapping)], value[: len(slot_mapping)]
        ridgeline.rope_and_cache(
            key[:, :0], key, value, None, None, None, *self._caches(kv_cache), slot_mapping
        )

    def _takes(self, batch: Any, kv_cache: Array) -> bool:
        if self.refusal is not None:
            return False
        if not _is_power_of_two(kv_cache.shape[2]):
            report.leave("attention", "the cache's block size is not a power of two")
            return False
        return (
            batch.causal is True
            and not getattr(batch, "use_cascade", False)
            and all(getattr(batch, mask, None) is None for mask in _MASKS)
        )

    def forward(
        self,
        layer: Any,
        query: Array,
        key: Array,
        value: Array,
        kv_cache: Array,
        attn_metadata: Any,
        output: Array,
        output_scale: Array | None = None,
        output_block_scale: Array | None = None,
    ) -> Array:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if output_scale is not None or output_block_scale is not None or not self._takes(batch, kv_cache):
            return super().forward(
                layer, query, key, value, kv_cache, batch, output, output_scale, output_block_scale
            )
        tokens, sequences = batch.num_actual_tokens, len(batch.query_start_loc) - 1
        # Token i is then sequence i's. Sequences that only pad a CUDA graph come last, and have no keys.
        decodes = batch.max_query_len == 1 and tokens == sequences
        ridgeline.attention_paged(
            query[:tokens],
            *self._caches(kv_cache),
            batch.block_table[:sequences],
            batch.seq_lens[:sequences],
            cu_seqlens_q=None if decodes else batch.query_start_loc,
            is_causal=True,
            scale=self.scale,
            window=getattr(batch, "sliding_window", None) or self.sliding_window,
            softcap=self.logits_soft_cap or None,
            sinks=plain(self.sinks),
            out=output[:tokens],
        )
        return output


class RidgelineMetadataBuilder(flash_attn.FlashAttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._runs_on_ridgeline = _is_power_of_two(self.block_size) and all(
            getattr(layers[name].impl, "refusal", "") is None for name in layer_names
        )
        # That schedule costs a launch in every step, and FlashAttention also runs without it.
        self.aot_schedule: bool = self.aot_schedule and not self._runs_on_ridgeline

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A graph that was recorded for one query a sequence cannot replay a batch with prompts in it."""
        return AttentionCGSupport.UNIFORM_BATCH

    def use_cascade_attention(self, *arguments: Any, **keywords: Any) -> bool:
        return not self._runs_on_ridgeline and bool(super().use_cascade_attention(*arguments, **keywords))


class RidgelineAttentionBackend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type:
        return RidgelineAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RidgelineMetadataBuilder


def install() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.FLASH_ATTN, f"{__name__}.{RidgelineAttentionBackend.__name__}")
