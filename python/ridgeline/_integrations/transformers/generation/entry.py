"""The `generate` of an accelerated model. transformers still reads its arguments."""

import contextlib
import copy
import logging
import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.generation import GenerationMixin, GenerationMode

from ridgeline._compile.report import in_progress
from ridgeline._integrations.transformers.generation.decoder import Decoder
from ridgeline._integrations.transformers.generation.request import (
    CACHE_NAMES,
    Request,
    UnsupportedError,
    read_request,
)
from ridgeline._integrations.transformers.generation.twin import check_model, fingerprint
from ridgeline._ops.schema import Array

_log = logging.getLogger("ridgeline")

# The host reads a token only when so many later steps are queued, so that the GPU never waits for it.
_STEPS_AHEAD = 2
_FOR_OTHER_LOOPS = ("custom_generate", "assistant_model", "synced_gpus", "tokenizer", *CACHE_NAMES)


@dataclass
class _Server:
    """What is kept for one model."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    fingerprint: list[Any] | None = None
    decoder: Decoder | None = None
    refusal: str = ""
    told: set[str] = field(default_factory=set)

    def decoder_for(self, model: Any, request: Request) -> Decoder:
        if self.fingerprint != (found := fingerprint(model)):
            self.fingerprint, self.decoder, self.refusal = found, None, ""
        if self.refusal:
            raise UnsupportedError(self.refusal)
        try:
            if self.decoder is None:
                check_model(model)
                self.decoder = Decoder(model)
            if self.decoder.prepare(request):
                self.fingerprint = fingerprint(model)
            return self.decoder
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _log.debug("ridgeline: the trace failed", exc_info=True)
            line = str(error).strip().partition("\n")[0]
            cause = f"its step cannot be traced: {type(error).__name__}: {line}"
            self.decoder, self.refusal = None, str(error) if isinstance(error, UnsupportedError) else cause
            raise UnsupportedError(self.refusal) from None


def _uncompiled(model: Any, server: _Server, reason: str) -> Any:
    """Says why transformers' loop runs, and returns the model as it was before `accelerate` compiled it."""
    message = f"generate runs transformers' own loop, since {reason}"
    if reason not in server.told:
        server.told.add(reason)
        _log.warning("ridgeline: %s", message)
    if report := in_progress():
        report.add_graph(message, "")
    plain = copy.copy(model)
    vars(plain).pop("generate", None)
    return plain


def _on_host(steps: Iterable[Array], device: Any, rows: int, safe_steps: float) -> Iterator[list[int]]:
    """A step after the first `safe_steps` is queued only when all earlier tokens have been read."""
    if device.type != "cuda":
        yield from (tokens.tolist() for tokens in steps)
        return
    buffers = torch.empty(_STEPS_AHEAD + 1, rows, dtype=torch.long, device="cpu", pin_memory=True)
    queued: deque[tuple[Array, Any]] = deque()

    def oldest() -> list[int]:
        buffer, copied = queued.popleft()
        copied.synchronize()
        tokens: list[int] = buffer.tolist()
        return tokens

    for index, tokens in enumerate(steps):
        queued.append(
            (
                buffers[index % len(buffers)].copy_(tokens, non_blocking=True),
                torch.cuda.current_stream().record_event(),
            )
        )
        while len(queued) > (_STEPS_AHEAD if index + 1 < safe_steps else 0):
            yield oldest()
    while queued:
        yield oldest()


def _safe_steps(model: Any, request: Request) -> float:
    """Counts the steps that fit a table of learned positions. A step past a stop could leave it."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    return float(positions + 1 - (request.prompts.shape[1] - min(request.padding)))


def _decode(decoder: Decoder, request: Request, streamer: Any, safe_steps: float) -> Array:
    """A row that has stopped goes on, on the device, and the host pads it."""
    prompts = request.prompts
    made, stopped = [], [False] * len(prompts)
    try:
        for chosen in _on_host(decoder.tokens(request), prompts.device, len(prompts), safe_steps):
            made.append(
                [request.pad_token if done else token for token, done in zip(chosen, stopped, strict=True)]
            )
            stopped = [
                done or token in request.stop_tokens for token, done in zip(chosen, stopped, strict=True)
            ]
            if streamer is not None:
                streamer.put(torch.tensor(made[-1], device="cpu"))
            if all(stopped):
                break
    except torch.OutOfMemoryError:
        decoder.release()
        raise
    finally:
        decoder.finish()
    if streamer is not None:
        streamer.end()
    return torch.cat([prompts, torch.tensor(made, device=prompts.device).T], 1)


def _loop(
    server: _Server,
    streamer: Any,
    model: Any,
    input_ids: Array,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    """transformers calls this in place of its own loop."""
    with contextlib.ExitStack() as held:
        try:
            request = read_request(
                model, input_ids, logits_processor, stopping_criteria, generation_config, inputs
            )
            if not server.lock.acquire(blocking=False):
                raise UnsupportedError("another call is using the model's cache")
            held.callback(server.lock.release)
            # The state outlives the request, so it must not be made in inference mode.
            held.enter_context(torch.inference_mode(False))
            held.enter_context(torch.no_grad())
            held.enter_context(torch.cuda.device_of(input_ids))
            decoder = server.decoder_for(model, request)
        except UnsupportedError as error:
            reason = str(error)
        else:
            return _decode(decoder, request, streamer, _safe_steps(model, request))
    return type(model)._sample(
        _uncompiled(model, server, reason),
        input_ids,
        logits_processor,
        stopping_criteria,
        generation_config,
        streamer=streamer,
        **inputs,
    )


def _why_not_our_loop(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """Gives the reasons that must be known before transformers is told to use another loop."""
    if type(model).generate is not GenerationMixin.generate or model.config.is_encoder_decoder:
        return "the model has an encoder, or a decoding loop of its own"
    if len(arguments) > 1:
        return "the call gives more than the prompts by position"
    for name in _FOR_OTHER_LOOPS:
        if keywords.get(name) is not None and keywords[name] is not False:
            return f"the call gives {name}"
    config, _ = model._prepare_generation_config(**{"generation_config": None, **keywords})
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    return ""


class Generate:
    """Stands in a model's attribute `generate`."""

    def __init__(self, model: Any) -> None:
        self.model, self.server = model, _Server()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model keeps nothing of this one's."""
        return Generate, (self.model,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self.model
        if reason := _why_not_our_loop(model, arguments, keywords):
            return _uncompiled(model, self.server, reason).generate(*arguments, **keywords)
        loop = partial(_loop, self.server, keywords.get("streamer"))
        return type(model).generate(model, *arguments, **keywords | {"custom_generate": loop})
