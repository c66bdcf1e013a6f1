"""Times the networks of the `models` suite beside Inductor, and prints a line of JSON for each.

    python tools/tune/time_models.py sd15 "sd15, frozen" "sd15, 30 steps" resnet-50

It measures as `ridgeline bench models` does, but compiles the networks side by side, which takes a fraction
of the time. It adds each one's first result, peak memory and error.
"""

import json
import statistics
import sys

import torch
from turns import Measurement, measure_in_turns

from ridgeline._cli.bench import models, timing
from ridgeline._cli.bench.libraries import Call, TorchLibrary
from ridgeline._cli.bench.suites import SUITES
from ridgeline._cli.bench.workload import OURS, Case
from ridgeline._ops.devices import find_device


def peak_megabytes(call: Call) -> int:
    """Includes the weights, and covers the calls that consider, record and replay a CUDA graph."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        call()
    return int(torch.cuda.max_memory_allocated() >> 20)


def prepare(case: Case) -> Measurement:
    model, library = case.workload, TorchLibrary(torch, "cuda:0", 0)
    assert isinstance(model, models.Model)
    operands = model.operands(library)
    calls = model.contenders(library, find_device("cuda"), operands)
    plain = {name: calls[name] for name in (OURS, models.INDUCTOR)}
    first = timing.first_call_microseconds(library, plain)
    torch.cuda.empty_cache()

    def measure() -> None:
        line: dict[str, object] = {
            "model": model.name,
            "first_s": {name: round(time / 1e6, 1) for name, (time,) in first.items()},
            "peak_mb": {name: peak_megabytes(call) for name, call in plain.items()},
        }
        samples = timing.eager_microseconds(library, calls, case.repeats)
        times = {name: round(statistics.median(each) / 1e3, 3) for name, each in samples.items()}
        ratio = min(time for name, time in times.items() if name != OURS) / times[OURS]
        line |= {"ms": times, "ratio": round(ratio, 3)}
        if model.steps == 1:
            results = [call() for call in plain.values()]
            errors = models.error_ratios(model.network, model.built(operands), operands, *results)
            line["error"] = {name: round(error, 2) for name, error in zip(plain, errors, strict=True)}
        print(json.dumps(line), flush=True)
        calls.clear()
        torch.cuda.empty_cache()

    return measure


if __name__ == "__main__":
    cases = {
        case.workload.name: case
        for case in SUITES["models"](find_device("cuda"), 0)
        if case.measure == "eager"
    }
    if unknown := set(sys.argv[1:]) - set(cases):
        sys.exit(f"there is no model {unknown.pop()!r}; choose from {', '.join(map(repr, cases))}")
    measure_in_turns(prepare, [cases[name] for name in sys.argv[1:] or cases])
