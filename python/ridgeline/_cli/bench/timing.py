"""How calls are timed. Contenders take turns, in changing order, each after a rest."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.workload import OURS, Cost
from ridgeline._ops.devices import Device

Samples = dict[str, list[float]]

_HOST_CALLS = 200
_HOST_SAMPLES = 25
_GPU_SAMPLES = 17
_FEWEST_GPU_SAMPLES = 5
_EAGER_SAMPLES = 17
_EAGER_SECONDS = 2.0  # The time budget for all of ridgeline's samples, unless it leaves too few.
_CPU_SAMPLES = 5
_STEP_SAMPLES = 3
_MOST_OPERAND_SETS = 1000
# A sample is long enough to hide a graph's launch latency, and short enough that the GPU does not throttle.
_GPU_SAMPLE_SECONDS = 1e-3
_GPU_SECONDS = 0.04  # The time budget for all of a contender's samples, if it ran at the floor.
_QUEUED_SAMPLE_SECONDS = 0.02
_WARM_UP_SECONDS = 0.4
_EAGER_REST_SECONDS = 0.02
# BLAS and OpenMP threads spin for a while after a call, on the cores that the next contender needs.
_CPU_REST_SECONDS = 0.1


def operand_sets(device: Device, cost: Cost) -> int:
    """Returns how many copies of the operands to rotate through, so that each leaves L2 before reuse."""
    if device.kind == "cpu":
        return 1
    return min(
        _MOST_OPERAND_SETS, math.ceil(3 * device.cache_bytes / (cost.bytes_read or cost.bytes_written))
    )


def _alternate(samplers: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Each sampler gives the seconds for one call. The first round only warms up."""
    names = list(samplers)
    samples: Samples = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(samplers[name]() * 1e6)
    return {name: times[1:] for name, times in samples.items()}


def _wall_seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def host_microseconds(library: Library, calls: Mapping[str, Call]) -> Samples:
    """Measures the host's time to enqueue one call."""

    def sampler(call: Call) -> Callable[[], float]:
        def sample() -> float:
            library.synchronize()
            return _wall_seconds(call, _HOST_CALLS)

        return sample

    return _alternate({name: sampler(call) for name, call in calls.items()}, _HOST_SAMPLES)


def _finished_seconds(library: Library, call: Call, repeats: int = 1) -> float:
    library.synchronize()
    start = time.perf_counter()
    for _ in range(repeats - 1):
        call()
    result = call()
    # JAX has a stream of its own, which the library's synchronisation would miss.
    getattr(result, "block_until_ready", library.synchronize)()
    return (time.perf_counter() - start) / repeats


def eager_microseconds(library: Library, calls: Mapping[str, Call], repeats: int = 1) -> Samples:
    """Measures the wall time per call, from the start of `repeats` calls until the device has finished."""

    def sampler(call: Call) -> Callable[[], float]:
        def sample() -> float:
            time.sleep(_EAGER_REST_SECONDS)
            return _finished_seconds(library, call, repeats)

        return sample

    affordable = int(_EAGER_SECONDS / _finished_seconds(library, calls[OURS]) / repeats)
    rounds = min(_EAGER_SAMPLES, max(_FEWEST_GPU_SAMPLES, affordable))
    return _alternate({name: sampler(call) for name, call in calls.items()}, rounds)


class Steps(NamedTuple):
    """What a call returns if it runs a loop, and times that itself."""

    value: Any
    seconds_each: float


def step_microseconds(calls: Mapping[str, Callable[[], Any]]) -> Samples:
    def sampler(call: Callable[[], Steps]) -> Callable[[], float]:
        return lambda: call().seconds_each

    return _alternate({name: sampler(call) for name, call in calls.items()}, _STEP_SAMPLES)


def queued_microseconds(library: Library, calls: Mapping[str, Call]) -> Samples:
    """For WebGPU, which has no graphs: the wall time per call, over enough calls to hide the final wait."""

    def sampler(call: Call) -> Callable[[], float]:
        _finished_seconds(library, call)  # The first call compiles.
        repeats = math.ceil(_QUEUED_SAMPLE_SECONDS / _finished_seconds(library, call, 2))
        return lambda: _finished_seconds(library, call, repeats)

    samplers = {name: sampler(call) for name, call in calls.items()}
    # A GPU lowers its clock while the host compiles or checks, and takes a while under load to raise it.
    warm = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm:
        samplers[OURS]()
    return _alternate(samplers, _FEWEST_GPU_SAMPLES)


def first_call_microseconds(library: Library, calls: Mapping[str, Call]) -> Samples:
    """Measures the wall time of the first call, with no warm-up, so there is only one sample."""
    return {name: [_finished_seconds(library, call) * 1e6] for name, call in calls.items()}


def cpu_microseconds(calls: Mapping[str, Call]) -> Samples:
    def sampler(call: Call) -> Callable[[], float]:
        repeats = math.ceil(0.03 / _wall_seconds(call, 1))

        def sample() -> float:
            time.sleep(_CPU_REST_SECONDS)
            return _wall_seconds(call, repeats)

        return sample

    return _alternate({name: sampler(call) for name, call in calls.items()}, _CPU_SAMPLES)


def gpu_microseconds(
    library: Library,
    sets: Sequence[Mapping[str, Call]],
    floor_seconds: float,
    most_rounds: int = _GPU_SAMPLES,
) -> Samples:
    """Times the replay of a CUDA graph that rotates through the operand sets, with all helper kernels."""
    launches = len(sets) * math.ceil(max(2, _GPU_SAMPLE_SECONDS / floor_seconds) / len(sets))

    def sampler(name: str) -> Callable[[], float]:
        replay = library.capture([sets[launch % len(sets)][name] for launch in range(launches)])
        rest = max(0.005, 4 * replay())

        def sample() -> float:
            time.sleep(rest)
            return replay() / launches

        return sample

    rounds = min(most_rounds, max(_FEWEST_GPU_SAMPLES, int(_GPU_SECONDS / (launches * floor_seconds))))
    return _alternate({name: sampler(name) for name in sets[0]}, rounds)
