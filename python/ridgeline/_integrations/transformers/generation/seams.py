"""The cache, mask and attention through which a model's own code reaches the paged cache.

Each raises `UnsupportedError` if the model does anything that attention over that cache would not reproduce.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, Cache
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function

from ridgeline._integrations.transformers.attention import check_keywords
from ridgeline._integrations.transformers.generation.cache import LayerShape
from ridgeline._integrations.transformers.generation.request import UnsupportedError
from ridgeline._integrations.transformers.probing import outside_modes
from ridgeline._ops.schema import Array

IMPLEMENTATION = "ridgeline_generate"

_thread = threading.local()


class _Mask(NamedTuple):
    window: int


class Call(Cache):  # type: ignore[misc]
    """The cache that one call of the model is given. `attend` is `Batch.attend`, or stands for it."""

    def __init__(self, attend: Callable[..., Array], past_length: Any) -> None:
        super().__init__(layers=[])
        self._attend, self._past_length = attend, past_length
        self._pending: tuple[Array, Array, int] | None = None
        self.shapes: list[LayerShape] = []
        self.windows: list[tuple[int, int]] = []  # Each layer's index in the model, and its mask's window.

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._past_length

    def update(
        self, key_states: Array, value_states: Array, layer_idx: int, *_: Any, **_keywords: Any
    ) -> tuple[Array, Array]:
        """Attention stores them, if the model passes them on unchanged."""
        self._check_attended()
        self._pending = key_states, value_states, layer_idx
        return key_states, value_states

    def _check_attended(self) -> None:
        if self._pending is not None:
            raise UnsupportedError("the model's attention does not use transformers' AttentionInterface")

    def attend(self, q: Array, k: Array, v: Array, window: int, *settings: Any) -> Array:
        if self._pending is None or k is not self._pending[0] or v is not self._pending[1]:
            raise UnsupportedError("the model does not attend to the keys and values that it caches")
        if not q.dtype == k.dtype == v.dtype or (q.is_cuda and q.dtype == torch.float32):
            raise UnsupportedError("the model's attention is not all in float16 or bfloat16")
        self.windows.append((self._pending[2], window))
        self._pending = None
        self.shapes.append(LayerShape(k.shape[1], k.shape[3], v.shape[3], k.dtype))
        return self._attend(q, k, v, len(self.shapes) - 1, window, *settings)

    def run(self, model: Callable[..., Any], **inputs: Any) -> Array:
        """Returns the logits of each row's last token."""
        outer, _thread.call = getattr(_thread, "call", None), self
        try:
            logits = model(**inputs, use_cache=True, return_dict=True).logits
        finally:
            _thread.call = outer
        self._check_attended()
        return logits[:, -1]


def _is_window(mask_function: Any, size: int) -> bool:
    """A mask by chunks has a local size too."""
    queries = 3 * size + torch.arange(2)[:, None]
    keys = queries + torch.tensor([-2 * size, -size, 1 - size, 0, 1])
    return bool(mask_function(0, 0, queries, keys).tolist() == [[False, False, True, True, False]] * 2)


def _make_mask(
    mask_function: Any,
    local_size: int | None = None,
    use_vmap: bool = False,
    attention_mask: Any = None,
    **_: Any,
) -> _Mask | None:
    """A model may make masks that none of its layers uses, so only attention refuses one."""
    if attention_mask is not None or use_vmap:
        return None
    if mask_function is causal_mask_function:
        return _Mask(0)
    return _Mask(local_size) if local_size and outside_modes(_is_window, mask_function, local_size) else None


def _attend(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Array | None = None,
    **keywords: Any,
) -> tuple[Array, None]:
    check_keywords(module, keywords, True)
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("the model's mask is neither causal nor a sliding window")
    return _thread.call.attend(query, key, value, attention_mask.window, scaling, softcap, s_aux), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
