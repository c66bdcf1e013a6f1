"""Finds the transformers models that can do without a causal mask.

transformers asks a model whether it supports SDPA or FlashAttention, but accepts a registered implementation
for any model. Eager attention's masks are right for all of them. Leaving a causal mask out is right only if
the model's own code expects that, and its layers say that they are causal.
"""

import functools
import inspect
import re
import sys
import warnings
import weakref
from types import ModuleType
from typing import Any

NAME = "ridgeline"

# A mask function is told only the configuration, so its identity stands for the model. An entry is removed
# when its configuration is freed.
_CONFIG_IDS: set[int] = set()
# A layer may hold a copy of its model's configuration, so layers are recognised by its class.
_CONFIG_CLASSES: set[type] = set()

_TESTS_FOR_SDPA = re.compile(r"""_attn_implementation\s*(==|!=|in|not in)\s.*["']sdpa["']""")
_DEFINES_ATTENTION = re.compile(r"^class \w*Attention\w*\(", re.MULTILINE)


def may_omit_causal_mask(config: Any) -> bool:
    return id(config) in _CONFIG_IDS


def declares_causality(layer: Any) -> bool:
    """Whether this layer's `is_causal` can be trusted. If not, only a mask hides keys."""
    return type(getattr(layer, "config", None)) in _CONFIG_CLASSES


@functools.cache
def _source(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        return ""


def _modules_defining(model: Any, base: type) -> list[ModuleType]:
    names = {cls.__module__ for cls in type(model).__mro__ if issubclass(cls, base) and cls is not base}
    return [sys.modules[name] for name in names if name in sys.modules]


def _uses_interface(modules: list[ModuleType]) -> bool:
    return any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def _expects_no_mask(model: Any, base: type) -> bool:
    modules = _modules_defining(model, base)
    return (
        (model._supports_sdpa or model._supports_flash_attn)
        and _uses_interface(modules)
        # Code that tests for the name "sdpa" takes ridgeline for eager attention or for FlashAttention.
        and not any(_TESTS_FOR_SDPA.search(_source(module)) for module in modules)
    )


def _inspect_layers(model: Any, base: type) -> None:
    config = model.config
    parts = [part for part in model.modules() if getattr(part, "config", None) is config]
    if any(getattr(part, "is_causal", False) for part in parts) and all(
        _expects_no_mask(part, base) for part in parts if isinstance(part, base)
    ):
        _CONFIG_IDS.add(id(config))
        _CONFIG_CLASSES.add(type(config))
        weakref.finalize(config, _CONFIG_IDS.discard, id(config))
    else:
        _CONFIG_IDS.discard(id(config))


def _allow_own_attention(model: Any, base: type) -> None:
    """Layers that never call a registered function keep their eager code."""
    modules = _modules_defining(model, base)
    for module in modules:
        # Some models choose a layer's class from a table, by the implementation's name.
        for name, table in vars(module).items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table["eager"])
    if not _uses_interface(modules) and any(_DEFINES_ATTENTION.search(_source(module)) for module in modules):
        warnings.warn(
            f"ridgeline: the attention layers of {type(model).__name__} do not use transformers' "
            "AttentionInterface, so they run their own eager attention",
            stacklevel=1,
        )


def inspect_models(base: Any) -> None:
    """Inspects each `PreTrainedModel` that is built with ridgeline's attention or switched to it."""
    usual_check, usual_post_init = base.get_correct_attn_implementation, base.post_init

    # This runs when the implementation is switched, and before a new model's layers are built.
    @functools.wraps(usual_check)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **keywords: Any) -> Any:
        implementation = usual_check(model, *arguments, **keywords)
        if implementation == NAME:
            _allow_own_attention(model, base)
            _inspect_layers(model, base)
        return implementation

    @functools.wraps(usual_post_init)
    def post_init(model: Any, *arguments: Any, **keywords: Any) -> None:
        usual_post_init(model, *arguments, **keywords)
        if model.config._attn_implementation == NAME:
            _inspect_layers(model, base)

    base.get_correct_attn_implementation, base.post_init = get_correct_attn_implementation, post_init
