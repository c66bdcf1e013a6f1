"""`accelerate`: the one line that makes a PyTorch model faster."""

import functools
import sys
from typing import Any, TypeVar

from ridgeline._quantized import Format, checked_format

Model = TypeVar("Model")


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def _adapt_transformers(model: Any) -> None:
    from ridgeline._integrations.transformers import experts, models, quantization

    if getattr(model.config, "quantization_config", None):
        quantization.adopt_checkpoint(model)
    if any(map(experts.is_experts, model.modules())):
        model.set_experts_implementation(models.NAME)
    # A checkpoint may have brought a `generate` of its own.
    if model.can_generate() and "generate" not in vars(model):
        from ridgeline._integrations.transformers.generation.entry import Generate

        model.generate = Generate(model)


def _transformers_models(module: Any) -> list[Any]:
    """Finds the outermost ones, as inside a PEFT model."""
    if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return [module]
    return [found for child in module.children() for found in _transformers_models(child)]


def accelerate(model: Model, *, freeze: bool = False, quantize: Format | None = None) -> Model:
    """Makes a model run on ridgeline's kernels, in place, and returns it.

    Calling the model then goes through the compile back end. A transformers model also gets our experts, our
    kernels for the layers that its checkpoint quantised, and a `generate` that replays whole steps. Whatever
    cannot be made faster runs as before, and `compile_report` says why.

    Args:
        model: any `torch.nn.Module`.
        freeze: the back end's option, which trades memory for speed. `generate` does not need it.
        quantize: a format for the weights of linear layers and experts, which trades accuracy for speed.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate: model is of type {type(model).__name__}, but must be a torch.nn.Module")
    if not isinstance(freeze, bool):
        raise TypeError(f"accelerate: freeze is {freeze!r}, but must be True or False")
    if quantize is not None:
        checked_format("accelerate", quantize)
    from ridgeline._compile.compiler import compile_graph
    from ridgeline._integrations.transformers.quantization import quantize_layers

    module: Any = model
    for part in _transformers_models(module):
        _adapt_transformers(part)
    if quantize is not None:
        quantize_layers(module, quantize)
    settings = {"backend": compile_graph, "options": {"freeze": freeze}}
    if type(module).forward.__module__.startswith("torch."):
        # Some releases of Dynamo start no graph in PyTorch's own modules, so this one starts a frame earlier.
        module._compiled_call_impl = functools.partial(torch.compile(_call, **settings), module._call_impl)
    else:
        module.compile(**settings)
    return model
