"""`accelerate`: the one line that makes a PyTorch model faster."""

import sys
from typing import Any, TypeVar

from ridgeline._quantized import Format, checked_format

Model = TypeVar("Model")


def _loaded(module: str, name: str) -> Any:
    """Returns a class for `isinstance`, which nothing matches if its library has not been imported."""
    return getattr(sys.modules.get(module), name, ())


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
    if isinstance(module, _loaded("transformers.modeling_utils", "PreTrainedModel")):
        return [module]
    return [found for child in module.children() for found in _transformers_models(child)]


def accelerate(model: Model, *, freeze: bool = False, quantize: Format | None = None) -> Model:
    """Makes a model run on ridgeline's kernels, in place, and returns it.

    Calling the model then goes through the compile back end. A transformers model also gets our experts, our
    kernels for the layers that its checkpoint quantised, and a `generate` that replays whole steps. Whatever
    cannot be made faster runs as before, and `compile_report` says why.

    Args:
        model: any `torch.nn.Module`, or a pipeline of diffusers.
        freeze: the back end's option, which trades memory for speed. `generate` does not need it.
        quantize: a format for the weights of linear layers and experts, which trades accuracy for speed.
    """
    torch = sys.modules.get("torch")
    is_pipeline = isinstance(model, _loaded("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"))
    if torch is None or not (is_pipeline or isinstance(model, torch.nn.Module)):
        raise TypeError(
            f"accelerate: model is of type {type(model).__name__}, "
            "but must be a torch.nn.Module or a pipeline of diffusers"
        )
    if not isinstance(freeze, bool):
        raise TypeError(f"accelerate: freeze is {freeze!r}, but must be True or False")
    if quantize is not None:
        checked_format("accelerate", quantize)
    from ridgeline._integrations import diffusers
    from ridgeline._integrations.compiled_modules import compile_module
    from ridgeline._integrations.transformers.quantization import quantize_layers

    given: Any = model
    of_diffusers = _loaded("diffusers.models.modeling_utils", "ModelMixin")
    if is_pipeline or isinstance(model, of_diffusers):
        # A text encoder runs once for a picture, which would not repay compiling it.
        for part in given.components.values() if is_pipeline else [model]:
            if isinstance(part, of_diffusers):
                diffusers.accelerate_model(part, freeze, quantize)
        return model
    for part in _transformers_models(model):
        _adapt_transformers(part)
    if quantize is not None:
        quantize_layers(model, quantize)
    compile_module(model, freeze=freeze)
    return model
