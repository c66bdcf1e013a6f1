"""Every operation at once from many threads, and very many times."""

import ctypes
import gc
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ridgeline as rl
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


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def memory_in_use(device):
    """The bytes that malloc has given out, Python's blocks, and the GPU's bytes."""
    gc.collect()
    on_gpu = 0
    if device == "cuda":
        torch.cuda.synchronize()
        on_gpu = torch.cuda.memory_reserved() + torch.cuda.memory_allocated()
        # The driver's figure counts every process, so it is of no use when tests run in parallel.
        if "PYTEST_XDIST_WORKER" not in os.environ:
            on_gpu -= torch.cuda.mem_get_info()[0]
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), on_gpu


def test_ten_thousand_calls_leave_no_memory_behind(device):
    calls = calls_on(device)

    def repeat(count):
        # A worker thread would allocate its scratch memory whenever it first got a task, which would look
        # like a leak.
        with rl.options(num_threads=1):
            for function, operands in itertools.islice(itertools.cycle(calls), count):
                function(*operands)
        return memory_in_use(device)

    before, after = repeat(2000), repeat(10_000)
    heap, blocks, on_gpu = (late - early for early, late in zip(before, after, strict=True))
    assert heap < 64 << 10
    assert blocks < 300
    assert on_gpu == 0, "other processes on this GPU count too"
