"""A model's twin: a copy of its modules that shares its tensors, and whose attention uses the paged cache.

The user's model keeps its own attention, so it can be called, from any thread, as before.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ridgeline._compile.tracing import PlainWeight, Weight
from ridgeline._integrations.quantized_layers import QuantizedLayer
from ridgeline._integrations.transformers.generation.request import CACHE_NAMES, UnsupportedError
from ridgeline._integrations.transformers.generation.seams import IMPLEMENTATION, Call
from ridgeline._ops.schema import Array

_SIMPLE = (bool, int, float, str, type(None))
_OWN_LOOP = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}


def _tensors_of(module: Any) -> Iterator[Array]:
    return (
        tensor
        for held in (module._parameters, module._buffers)
        for tensor in held.values()
        if tensor is not None
    )


def _has_hooks(module: Any) -> bool:
    """transformers' own hooks only collect the outputs that a call asks for."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" in vars(module) or any(
        not getattr(hook, "__module__", "").startswith("transformers.utils") for hook in hooks
    )


def _summary(value: Any) -> Any:
    if isinstance(value, _SIMPLE):
        return value
    if isinstance(value, list | tuple | set):
        return [_summary(each) for each in value]
    if isinstance(value, dict):
        return [(key, _summary(each)) for key, each in value.items()]
    # A method is bound anew each time that it is looked up.
    return value if inspect.ismethod(value) else id(value)


def fingerprint(model: Any) -> list[Any]:
    """Changes with anything that a trace depends on, other than the tensors' values.

    Raises unless a trace can stand for the model.
    """
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        raise UnsupportedError("every module has a hook")
    found: list[Any] = []
    configs = {}
    for module in model.modules():
        attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES}
        if module.training and not isinstance(module, QuantizedLayer):
            raise UnsupportedError("the model is in training mode")
        if (module._forward_hooks or module._forward_pre_hooks or "forward" in attributes) and _has_hooks(
            module
        ):
            raise UnsupportedError(f"{type(module).__name__} has a hook")
        if isinstance(config := attributes.get("config"), PreTrainedConfig):
            configs[id(config)] = config
        found += [type(module).forward, *module._modules, *map(_summary, attributes.values())]
        found += [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in _tensors_of(module)]
    return [*found, *[_summary(vars(config)) for config in configs.values()]]


def check_model(model: Any) -> None:
    if getattr(model, "_is_stateful", False):
        raise UnsupportedError("the model has a state other than keys and values")
    if any(
        getattr(type(model), name, None) is not getattr(GenerationMixin, name, None) for name in _OWN_LOOP
    ):
        raise UnsupportedError("the model has a decoding loop of its own")
    tensors = [tensor for module in model.modules() for tensor in _tensors_of(module)]
    if model.device.type not in ("cpu", "cuda") or any(
        each.device != model.device or type(each.data) is not torch.Tensor for each in tensors
    ):
        raise UnsupportedError("the model's weights are not plain tensors, all on the CPU or all on one GPU")


def _copied(module: Any, copies: dict[int, Any], stand_in: Callable[[Any], Any]) -> Any:
    if id(module) in copies:
        return copies[id(module)]
    twin = copies[id(module)] = object.__new__(type(module))
    held = vars(twin)
    held.update(
        vars(module), _compiled_call_impl=None, generate=None, _forward_hooks={}, _forward_pre_hooks={}
    )
    for name in ("_parameters", "_buffers"):
        held[name] = {key: stand_in(tensor) for key, tensor in held[name].items()}
    held["_modules"] = {
        key: child if child is None else _copied(child, copies, stand_in)
        for key, child in module._modules.items()
    }
    if isinstance(module, QuantizedLayer):
        held["weights"] = list(map(stand_in, module.weights))
    if isinstance(config := held.get("config"), PreTrainedConfig):
        if id(config) not in copies:
            copies[id(config)] = copy.deepcopy(config)
            copies[id(config)]._attn_implementation = IMPLEMENTATION
        held["config"] = copies[id(config)]
    return twin


class Twin:
    def __init__(self, model: Any) -> None:
        parameters = inspect.signature(model.forward).parameters
        names = [name for name in CACHE_NAMES if name in parameters]
        if not names or "position_ids" not in parameters:
            raise UnsupportedError("the model takes no cache, or no positions")
        self._cache_name = names[0]
        layers = DynamicCache(config=model.config).layers
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            raise UnsupportedError("the model has a state other than keys and values")
        self._cache_windows = {
            index: layer.sliding_window for index, layer in enumerate(layers) if layer.is_sliding
        }
        self._extras = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_places = "cache_position" in parameters
        self._model = _copied(model, {}, lambda tensor: tensor)
        self._weights: dict[int, Weight] = {}
        for module in model.modules():
            self._weights |= {id(tensor): PlainWeight(tensor) for tensor in _tensors_of(module)}
            self._weights |= {
                id(held): held for held in (module.weights if isinstance(module, QuantizedLayer) else ())
            }

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights.values())

    def logits(self, call: Call, tokens: Array, positions: Array, *stand_ins: Array) -> Array:
        """Calls the model, with these tensors in place of its `weights` if there are any."""
        given = dict(zip(self._weights, stand_ins, strict=False))
        model = _copied(self._model, {}, lambda weight: given.get(id(weight))) if given else self._model
        inputs = {"input_ids": tokens, "position_ids": positions, self._cache_name: call, **self._extras}
        if self._takes_places:
            inputs["cache_position"] = (
                torch.arange(tokens.shape[1], device=tokens.device) + call.get_seq_length()
            )
        logits = call.run(model, **inputs)
        if any(
            layer in self._cache_windows and not 0 < window <= self._cache_windows[layer]
            for layer, window in call.windows
        ):
            raise UnsupportedError("the model's own cache drops keys that its mask shows")
        return logits
