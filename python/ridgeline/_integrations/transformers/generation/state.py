"""What a batch keeps on the device from one token to the next, at addresses that a CUDA graph can record."""

import math
from typing import Any

import torch

import ridgeline
from ridgeline._integrations.transformers.generation.cache import Batch, Pool
from ridgeline._integrations.transformers.generation.request import Request
from ridgeline._ops.schema import Array


class Sampler:
    """Chooses each row's next token. The request's settings are in device memory too."""

    def __init__(self, rows: int, vocabulary: int, device: Any) -> None:
        self._reals = torch.zeros(4, dtype=torch.float32, device=device)
        self._top_k = torch.zeros((), dtype=torch.long, device=device)
        self._seen = torch.zeros(rows, vocabulary, dtype=torch.bool, device=device)
        self._held_back = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self.penalises = self.holds_back = False

    def begin(self, request: Request) -> None:
        vocabulary = len(self._held_back)
        self._reals.copy_(
            torch.tensor(
                [request.temperature, request.top_p, request.min_p, request.penalty],
                dtype=torch.float32,
                device="cpu",
            )
        )
        self._top_k.fill_(request.top_k)
        self.penalises, self.holds_back = request.penalty != 1, request.least_new_tokens > 0
        if self.penalises:
            prompts, device = request.prompts, self._seen.device
            counts = torch.arange(prompts.shape[1], device=device) >= torch.as_tensor(
                request.unpenalised, device=device
            ).view(-1, 1)
            rows, places = counts.expand(prompts.shape).nonzero(as_tuple=True)
            self._seen.zero_()[rows, prompts[rows, places]] = True
        if self.holds_back:
            self._held_back.zero_()[[token for token in request.held_back if 0 <= token < vocabulary]] = True

    def release_stop_tokens(self) -> None:
        self._held_back.zero_()

    def choose(self, logits: Array, key: Array, tokens: Array) -> None:
        """Writes `tokens`, which is int64 `[rows, 1]`."""
        temperature, top_p, min_p, penalty = self._reals
        if self.penalises:
            logits = logits.float()
            logits = torch.where(
                self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits
            )
        if self.holds_back:
            logits = logits.masked_fill_(self._held_back, -math.inf)
        tokens[:, 0] = ridgeline.sample(
            logits, key, temperature=temperature, top_k=self._top_k, top_p=top_p, min_p=min_p
        )
        if self.penalises:
            self._seen.scatter_(1, tokens, True)


class Counters:
    """Everything that a step advances by one is in one array. Rows past the request's own stand still."""

    def __init__(self, rows: int, device: Any) -> None:
        self._rows = rows
        self._values, self._steps = torch.zeros(2, 2 * rows + 2, dtype=torch.long, device=device)
        self.positions, self._lengths, self.past_length, key = self._values.split([rows] * 2 + [1, 1])
        self.key = key.view(torch.int32)
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self._tables: dict[int, Array] = {}

    def place(self, request: Request, past_length: int) -> None:
        """Sets them for the step that follows `past_length` tokens, padding included."""
        rows = len(request.padding)
        spare = self._rows - rows
        positions = [past_length - padding for padding in request.padding]
        values = [
            *positions,
            *[0] * spare,
            *[position + 1 for position in positions],
            *[0] * spare,
            past_length,
        ]
        self._values[:-1] = torch.tensor(values, device="cpu")
        self._steps.copy_(torch.tensor(([1] * rows + [0] * spare) * 2 + [1, 1], device="cpu"))

    def batch(self, pool: Pool, rows: int, width: int) -> Batch:
        """Returns the batch for sequences of up to `width` pages."""
        if width not in self._tables:
            self._tables[width] = self.tokens.new_zeros((self._rows, width), dtype=torch.int32)
        self._tables[width][:rows] = page_table(pool, rows, width)
        return Batch(pool, self._tables[width], self._lengths)

    def seed(self) -> None:
        """Takes the key from PyTorch's generator, so that `torch.manual_seed` repeats a result."""
        self.key.random_()

    def advance(self) -> None:
        self._values += self._steps


def page_table(pool: Pool, rows: int, width: int) -> Array:
    first = torch.tensor(pool.first_pages(rows), dtype=torch.int32, device="cpu")
    return (first[:, None] + torch.arange(width, dtype=torch.int32, device="cpu")).clamp(max=pool.pages - 1)
