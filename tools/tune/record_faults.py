"""Profiles small programs that each have one known fault, or none, for tests/data/faults.

record_faults.py FOLDER names each trace CAUSE.PROGRAM.json.gz.
"""

import gzip
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from tracing import trace_of

Programs = dict[str, Callable[[], object]]


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.float16, device="cuda") / shape[-1] ** 0.5


def repeated(count: int, step: Callable[[Any], Any], start: Any) -> Callable[[], object]:
    def run() -> object:
        value = start
        for _ in range(count):
            value = step(value)
        return value

    return run


def busy_programs() -> Programs:
    tall, square, bias = normal(131072, 512), normal(512, 512), normal(512)
    matrix = bias.expand_as(tall).contiguous()
    image = normal(64, 128, 56, 56).to(memory_format=torch.channels_last)
    filters = normal(128, 128, 3, 3).to(memory_format=torch.channels_last) / 16
    planes, heads, wide = image.contiguous(), normal(8, 16, 2048, 64), normal(4096, 4096)
    odd, vocabulary, states = normal(8, 1023, 1023), normal(50257, 768), normal(2048, 768)
    return {
        "healthy.products": repeated(12, lambda x: x @ wide, wide),
        "healthy.linear": repeated(12, lambda x: functional.linear(x, square, bias), tall),
        "healthy.conv": repeated(12, lambda x: functional.conv2d(x, filters, padding=1), image),
        "healthy.attention": repeated(12, lambda x: functional.scaled_dot_product_attention(x, x, x), heads),
        "unfused_epilogue.bias": repeated(12, lambda x: x @ square + bias, tall),
        "unfused_epilogue.gelu": repeated(12, lambda x: functional.gelu(functional.linear(x, square)), tall),
        "unfused_epilogue.matrix": repeated(12, lambda x: torch.addmm(matrix, x, square), tall),
        "unfused_epilogue.conv": repeated(
            12, lambda x: functional.conv2d(x, filters, bias[:128], padding=1).relu(), image
        ),
        "misaligned.vocabulary": repeated(8, lambda _: functional.linear(states, vocabulary), None),
        "misaligned.batched": repeated(12, lambda x: x @ odd, odd),
        "layout_copy.planes": repeated(
            12, lambda x: functional.conv2d(x, filters.contiguous(), padding=1), planes
        ),
        "layout_copy.transpose": repeated(12, lambda x: (x @ wide).t().contiguous(), wide),
        "unfused_attention.plain": repeated(6, lambda x: (x @ x.mT / 8).softmax(-1) @ x, heads),
    }


def idle_programs() -> Programs:
    small, medium, large = normal(64, 64), normal(1024, 1024), normal(3072, 3072)
    streams = [torch.cuda.Stream() for _ in range(3)]

    def after(wait: Callable[[Any], object], weight: Any) -> Callable[[], object]:
        def step(x: Any) -> Any:
            x = x @ weight
            wait(x)
            return x

        return repeated(30, step, weight)

    def handed_on(x: Any) -> Any:
        for previous, stream in zip(streams[-1:] + streams, streams, strict=False):
            stream.wait_event(previous.record_event())
            with torch.cuda.stream(stream):
                x = x @ medium
        return x

    return {
        "launch_bound.cell": repeated(50, lambda x: torch.tanh(x @ small + x), small),
        "launch_bound.norms": repeated(50, lambda x: functional.layer_norm(x, (1024,)).softmax(-1), medium),
        "host_sync.synchronize": after(lambda _: torch.cuda.synchronize(), large),
        "host_sync.copy": after(lambda x: x[0].cpu(), large),
        "host_sync.test": after(lambda x: bool(x[0, 0] > 0), large),
        "host_sync.nonzero": after(lambda x: x[0].nonzero(), large),
        "cross_stream.three": repeated(15, handed_on, medium),
    }


def main() -> None:
    torch.backends.cudnn.benchmark = True
    programs = busy_programs() | idle_programs()
    trace_of(next(iter(programs.values())))
    for name, program in programs.items():
        program()
        torch.cuda.synchronize()
        text = json.dumps(trace_of(program))
        Path(sys.argv[1], f"{name}.json.gz").write_bytes(gzip.compress(text.encode()))


if __name__ == "__main__":
    main()
