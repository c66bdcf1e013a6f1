"""Reads what one call of `generate` asks for, from what transformers has prepared for its own loop."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.generation import logits_process, stopping_criteria

from ridgeline._ops.schema import Array


class UnsupportedError(Exception):
    """Says why transformers' own loop must run."""


# Each processor's place in the order in which `Sampler` applies them, and its setting.
_PROCESSORS = {
    logits_process.RepetitionPenaltyLogitsProcessor: (0, "penalty"),
    logits_process.MinLengthLogitsProcessor: (1, ""),
    logits_process.MinNewTokensLengthLogitsProcessor: (1, ""),
    logits_process.TemperatureLogitsWarper: (2, "temperature"),
    logits_process.TopKLogitsWarper: (3, "top_k"),
    logits_process.TopPLogitsWarper: (4, "top_p"),
    logits_process.MinPLogitsWarper: (5, "min_p"),
}
CACHE_NAMES = ("cache", "past_key_values")
_UNDERSTOOD = {
    *CACHE_NAMES,
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache",
    "logits_to_keep",
}


@dataclass
class Request:
    prompts: Array
    padding: list[int]  # The number of pad tokens to the left of each prompt.
    new_tokens: int = 0
    stop_tokens: set[int] = field(default_factory=set)
    pad_token: int = 0
    penalty: float = 1.0
    unpenalised: Any = 0  # The tokens at the start of each prompt that the penalty ignores.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # These tokens cannot be among the first `least_new_tokens`.
    held_back: list[int] = field(default_factory=list)
    least_new_tokens: int = 0


def _read_processors(request: Request, processors: Any) -> None:
    last = -1
    for processor in processors:
        place, name = _PROCESSORS.get(type(processor), (-2, ""))
        is_usual = (
            getattr(processor, "filter_value", -math.inf) == -math.inf
            and getattr(processor, "min_tokens_to_keep", 1) == 1
        )
        if place < last + bool(name) or not is_usual:
            raise UnsupportedError(f"the call needs {type(processor).__name__}")
        last = place
        if getattr(processor, "prompt_ignore_length", None) is not None:
            request.unpenalised = processor.prompt_ignore_length
        if name:
            setattr(request, name, getattr(processor, name))
            continue
        tokens = processor.eos_token_id.tolist()
        if request.held_back not in ([], tokens):
            raise UnsupportedError("the call has least lengths for different stop tokens")
        least = (
            processor.min_length
            if hasattr(processor, "min_length")
            else processor.prompt_length_to_skip + processor.min_new_tokens
        )
        request.held_back = tokens
        request.least_new_tokens = max(request.least_new_tokens, least - request.prompts.shape[1])


def _read_criteria(request: Request, criteria: Any) -> None:
    lengths = []
    for criterion in criteria:
        if type(criterion) is stopping_criteria.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is stopping_criteria.EosTokenCriteria:
            request.stop_tokens.update(criterion.eos_token_id.flatten().tolist())
        else:
            raise UnsupportedError(f"the call needs {type(criterion).__name__}")
    if not lengths:
        raise UnsupportedError("the call has no greatest length")
    request.new_tokens = max(min(lengths) - request.prompts.shape[1], 1)


def _left_padding(prompts: Array, inputs: dict[str, Any]) -> list[int]:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and mask.shape != prompts.shape:
        raise UnsupportedError("the attention mask does not have the prompts' shape")
    mask = torch.ones(prompts.shape, dtype=torch.long, device="cpu") if mask is None else mask.cpu().long()
    padding = (mask == 0).sum(-1, keepdim=True)
    places = torch.arange(prompts.shape[1], device="cpu") - padding
    if not torch.equal(mask, (places >= 0).long()) or not mask[:, -1].all():
        raise UnsupportedError("the prompts are not padded on the left")
    if positions is None:
        raise UnsupportedError("the model takes no positions")
    if (
        positions.ndim != 2
        or positions.shape[1] != mask.shape[1]
        or ((positions.cpu() != places) & (places >= 0)).any()
    ):
        raise UnsupportedError("the positions do not count each prompt's tokens from 0")
    counts: list[int] = padding.flatten().tolist()
    return counts


def _is_nothing(value: Any) -> bool:
    return (
        value is None or value is False or (isinstance(value, dict) and all(map(_is_nothing, value.values())))
    )


def read_request(
    model: Any, prompts: Array, processors: Any, criteria: Any, config: Any, inputs: dict[str, Any]
) -> Request:
    """`inputs` are the keywords for the model."""
    if config.return_dict_in_generate:
        raise UnsupportedError("the call asks for more than the tokens")
    if not config.use_cache or config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        raise UnsupportedError("the call asks for another kind of cache")
    if prompts.ndim != 2 or prompts.numel() == 0 or prompts.device != model.device:
        raise UnsupportedError("the prompts are not tokens on the model's device")
    if torch.is_autocast_enabled(prompts.device.type):
        raise UnsupportedError("autocast is on")
    # A model may add inputs of its own.
    for given in (inputs, model.prepare_inputs_for_generation(prompts, **inputs)):
        if others := [
            name for name, value in given.items() if name not in _UNDERSTOOD and not _is_nothing(value)
        ]:
            raise UnsupportedError(f"the model is given {others[0]}")
    if given.get("input_ids") is None or not torch.equal(given["input_ids"], prompts):
        raise UnsupportedError("the model rearranges its tokens")
    request = Request(prompts, _left_padding(prompts, inputs))
    _read_processors(request, processors)
    _read_criteria(request, criteria)
    if request.stop_tokens:
        request.pad_token = int(config._pad_token_tensor)
    if not config.do_sample:
        request.temperature = 0.0
    return request
