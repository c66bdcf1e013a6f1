"""Every operation at once from many threads, and very many times."""

import gc
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.calls import CALLS, operands_of

torch = pytest.importorskip("torch")


def calls_on(device):
    return [
        (function, [torch.from_numpy(operand).to(device) for operand in operands_of(name)])
        for name, (function, _) in CALLS.items()
    ]


@pytest.mark.gpu
def test_eight_threads_on_eight_streams_for_a_minute():
    calls = calls_on("cuda")
    expected = [function(*operands) for function, operands in calls]
    torch.cuda.synchronize()
    end = time.monotonic() + 60

    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros(len(calls), dtype=torch.bool, device="cuda")
            while time.monotonic() < end:
                for index in (*range(first, len(calls)), *range(first)):
                    function, operands = calls[index]
                    wrong[index] |= (function(*operands) != expected[index]).any()
            return list(itertools.compress(CALLS, wrong.tolist()))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [[]] * 8


def memory_in_use(device):
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if device == "cpu":
        return host, len(gc.get_objects()), 0
    torch.cuda.synchronize()
    return host, len(gc.get_objects()), torch.cuda.memory_reserved() + torch.cuda.memory_allocated()


def test_ten_thousand_calls_leave_no_memory_behind(device):
    calls = calls_on(device)

    def repeat(count):
        for function, operands in itertools.islice(itertools.cycle(calls), count):
            function(*operands)
        return memory_in_use(device)

    before, after = repeat(1000), repeat(10_000)
    host, objects, on_gpu = (late - early for early, late in zip(before, after, strict=True))
    assert host < 512 << 10
    assert objects < 100
    assert on_gpu == 0
