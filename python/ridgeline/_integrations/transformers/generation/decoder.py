"""A model's traced steps, its cache and its CUDA graphs, which all serve one request after another."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ridgeline._compile.report import in_progress
from ridgeline._integrations.transformers.generation.cache import PAGE_SIZE, Batch, Pool
from ridgeline._integrations.transformers.generation.request import Request
from ridgeline._integrations.transformers.generation.seams import Call
from ridgeline._integrations.transformers.generation.state import Counters, Sampler, page_table
from ridgeline._integrations.transformers.generation.step import Step
from ridgeline._integrations.transformers.generation.twin import Twin
from ridgeline._ops.options import state
from ridgeline._ops.schema import Array

# Prompts go through the model in chunks of so many tokens, which bounds the memory for activations.
_CHUNK_TOKENS = 4096
# A request first gets room for so many new tokens, however many it may make.
_FIRST_NEW_TOKENS = 1024
_LEAST_PAGES = 8
# The pool is at least this share of the weights, so that most requests of a large model find it big enough.
_LEAST_SHARE_OF_WEIGHTS = 0.04
# A pool that takes more of the device's memory is released after its request.
_MOST_SHARE_KEPT = 1 / 8
# Attention is planned for the page table's width, so there is a graph for this many keys, and one for each
# fourfold of that.
_SHORTEST_TABLE = 2048


def _padded_rows(rows: int) -> int:
    """Batches of nearly the same size share a trace."""
    return 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // 8) * 8


def _table_width(keys: int) -> int:
    most = _SHORTEST_TABLE
    while most < keys:
        most *= 4
    return most // PAGE_SIZE


class _Rows:
    """What serves one batch size."""

    def __init__(self, twin: Twin, rows: int, device: Any) -> None:
        self.step = Step(twin, rows, device)
        self.counters = Counters(rows, device)
        self.sampler = Sampler(rows, self.step.vocabulary, device)

    def advance(self, batch: Batch) -> None:
        counters = self.counters
        logits = self.step(batch, counters.tokens, counters.positions[:, None], counters.past_length[0])
        counters.advance()
        self.sampler.choose(logits, counters.key, counters.tokens)


class Decoder:
    def __init__(self, model: Any) -> None:
        self._twin, self._device = Twin(model), model.device
        self._weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._rows: dict[int, _Rows] = {}
        self._graphs: dict[Any, Any] = {}
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)

    def prepare(self, request: Request) -> bool:
        """Traces a step for the request's batch size, unless there is one. Returns whether it did."""
        if (rows := _padded_rows(len(request.padding))) in self._rows:
            return False
        self._rows[rows] = _Rows(self._twin, rows, self._device)
        if len(self._rows) == 1:
            self._pool = Pool(self._rows[rows].step.shapes, self._device)
            torch.cuda.empty_cache()  # The weights that have moved leave their old memory there.
        return True

    def tokens(self, request: Request) -> Iterator[Array]:
        """Queues one step at a time, and yields the array that it will leave the rows' new tokens in."""
        rows, length = request.prompts.shape
        own = self._rows[_padded_rows(rows)]
        if report := in_progress():
            report.add_graph(own.step.not_replayed, "")
        longest = length - min(request.padding)
        last = longest + request.new_tokens - 1
        self._reserve(rows, min(last, longest + _FIRST_NEW_TOKENS), keeps=False)
        own.sampler.begin(request)
        if request.temperature > 0:
            own.counters.seed()
        logits = self._read_prompts(request)
        own.sampler.choose(
            torch.nn.functional.pad(logits, (0, 0, 0, _padded_rows(rows) - rows)),
            own.counters.key,
            own.counters.tokens,
        )
        yield own.counters.tokens[:rows, 0]

        most_keys = 0
        for made in range(1, request.new_tokens):
            if made == request.least_new_tokens:
                own.sampler.release_stop_tokens()
            if (keys := longest + made) > most_keys:
                if keys > self._pool.pages // rows * PAGE_SIZE:
                    self._reserve(rows, min(last, keys * 3 // 2), keeps=True)
                width = _table_width(keys)
                most_keys = min(width, self._pool.pages // rows) * PAGE_SIZE
                own.counters.place(request, length + made - 1)
                advance = partial(own.advance, own.counters.batch(self._pool, rows, width))
                variant = (own, width, own.sampler.penalises, own.sampler.holds_back, state.values)
            if variant in self._graphs and not report:
                self._graphs[variant].replay()
            elif self._device.type == "cuda" and not own.step.not_replayed and not report:
                self._graphs[variant] = self._run_and_record(advance)
            else:
                advance()
            yield own.counters.tokens[:rows, 0]

    def finish(self) -> None:
        """Waits for the device, since the next request may come on another stream."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            memory = torch.cuda.get_device_properties(self._device).total_memory
            if self._pool.pages * self._pool.page_bytes <= _MOST_SHARE_KEPT * memory:
                return
        self.release()

    def release(self) -> None:
        self._graphs.clear()
        self._pool.release()

    def _reserve(self, rows: int, keys: int, keeps: bool) -> None:
        pages = rows * -(-keys // PAGE_SIZE)
        if pages <= self._pool.pages:
            return
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            pages = max(
                pages,
                _LEAST_PAGES,
                self._pool.pages * 5 // 4,
                int(_LEAST_SHARE_OF_WEIGHTS * self._weight_bytes / self._pool.page_bytes),
            )
        self._graphs.clear()
        if not keeps:
            self._pool.release()
        self._pool.grow(pages, rows)

    def _read_prompts(self, request: Request) -> Array:
        """Fills the cache, and returns the logits of each prompt's last token. Padding is not stored."""
        rows, length = request.prompts.shape
        padding, first_slots = torch.tensor(
            [request.padding, self._pool.first_pages(rows)], device=self._device
        )[..., None]
        table = page_table(self._pool, rows, -(-length // PAGE_SIZE)).to(self._device)
        chunk = max(_CHUNK_TOKENS // rows, 1)
        for start in range(min(request.padding), length, chunk):
            places = torch.arange(start, min(start + chunk, length), device=self._device) - padding
            slots = torch.where(places < 0, -1, PAGE_SIZE * first_slots + places)
            batch = Batch(self._pool, table, (places[:, -1] + 1).clamp(min=0), slots.flatten())
            logits = self._twin.logits(
                Call(batch.attend, start), request.prompts[:, start : start + chunk], places.clamp(min=0)
            )
        return logits

    def _run_and_record(self, advance: Callable[[], None]) -> Any:
        """A step runs once before it is recorded, since libraries set themselves up in their first call."""
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            advance()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                advance()
            finally:
                graph.capture_end()
        outer.wait_stream(self._stream)
        return graph
