"""Processes that get ready side by side, and then have the GPU to themselves one by one."""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

Job = TypeVar("Job")
Measurement = Callable[[], None]

_PROCESSES = 14


def _work(prepare: Callable[[Any], Measurement], jobs: Sequence[Any], pipe: Any) -> None:
    def attempt(job: Any, step: Callable[..., Any], *arguments: Any) -> Any:
        """A job that fails must not lose the other jobs' results."""
        try:
            return step(*arguments)
        except Exception:
            print(f"{job} failed: {traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)
            return None

    measurements = [attempt(job, prepare, job) for job in jobs]
    pipe.send("ready")
    pipe.recv()
    for job, measurement in zip(jobs, measurements, strict=True):
        if measurement is not None:
            attempt(job, measurement)
    pipe.send("done")


def measure_in_turns(
    prepare: Callable[[Job], Measurement], jobs: Sequence[Job], patience: float | None = None
) -> None:
    """Goes on without a process that dies, or that is not ready after `patience` seconds."""
    context = multiprocessing.get_context("spawn")
    count, start = min(_PROCESSES, len(jobs)), time.monotonic()
    pipes = [context.Pipe() for _ in range(count)]
    workers = [
        context.Process(target=_work, args=(prepare, jobs[i::count], pipes[i][1])) for i in range(count)
    ]
    for worker in workers:
        worker.start()
    for i, (worker, (pipe, _)) in enumerate(zip(workers, pipes, strict=True)):
        left = None if patience is None else max(0, start + patience - time.monotonic())
        if pipe not in wait([pipe, worker.sentinel], left):
            print(f"{jobs[i::count]} did not get ready: exit code {worker.exitcode}", file=sys.stderr)
            worker.kill()
    for worker, (pipe, _) in zip(workers, pipes, strict=True):
        pipe.send("go")
        if pipe.poll():
            pipe.recv()
        wait([pipe, worker.sentinel])
    for worker in workers:
        worker.join()
