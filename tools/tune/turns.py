"""Processes that get ready side by side, and then have the GPU to themselves one by one."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Job = TypeVar("Job")
Measurement = Callable[[], None]

_PROCESSES = 14


def _work(prepare: Callable[[Any], Measurement], jobs: Sequence[Any], ready: Any, turn: Any) -> None:
    def attempt(job: Any, step: Callable[..., Any], *arguments: Any) -> Any:
        """A job that fails must not lose the other jobs' results."""
        try:
            return step(*arguments)
        except Exception:
            print(f"{job} failed: {traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)
            return None

    measurements = [attempt(job, prepare, job) for job in jobs]
    ready.wait()
    with turn:
        for job, measurement in zip(jobs, measurements, strict=True):
            if measurement is not None:
                attempt(job, measurement)


def measure_in_turns(prepare: Callable[[Job], Measurement], jobs: Sequence[Job]) -> None:
    context = multiprocessing.get_context("spawn")
    count = min(_PROCESSES, len(jobs))
    ready, turn = context.Barrier(count), context.Lock()
    workers = [
        context.Process(target=_work, args=(prepare, jobs[i::count], ready, turn)) for i in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
