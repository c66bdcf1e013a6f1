"""Times PyTorch and ridgeline on sampled shapes, and prints rows for tests/data/timings.

time_shapes.py SEED COUNT, for COUNT each of GEMMs, attentions and convolutions.
"""

import functools
import json
import random
import statistics
import sys
import tempfile
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import Measurement, measure_in_turns

import ridgeline
from ridgeline._cli.bench import timing
from ridgeline._cli.bench.libraries import Call, TorchLibrary
from ridgeline._cli.bench.suites import sampled_shapes
from ridgeline._cli.bench.workload import OURS, Cost
from ridgeline._ops.devices import find_device

Row = dict[str, Any]

MOST_ROOFLINE_US = 1500
ROUNDS = 3
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}


def sampled_attention(rng: random.Random) -> Row:
    keys = rng.choice((77, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048, 3000, 4096, 8192))
    queries = rng.choice((keys,) * 10 + (1, 1024))
    heads = rng.choice((8, 12, 16, 20, 32))
    return {
        **{"suite": "attention", "b": rng.choice((1, 2, 4, 8, 16)), "h": heads, "sq": queries, "sk": keys},
        "d": rng.choice((40, 64, 80, 128) * 3 + (32, 96, 160, 256)),
        "kv_h": rng.choice((heads,) * 5 + (heads // 4,)),
        "causal": queries == keys and rng.random() < 0.5,
    }


def sampled_conv(rng: random.Random) -> Row:
    widths = (64, 96, 128, 192, 256, 320, 512, 640, 1024, 1280)
    row = {
        **{"suite": "conv", "n": rng.choice((1, 2, 4, 8, 16, 32))},
        **{"hw": rng.choice((7, 8, 14, 16, 28, 32, 56, 64, 112)), "cin": rng.choice(widths)},
        **{"cout": rng.choice(widths), "r": rng.choice((1, 3, 3)), "stride": rng.choice((1, 1, 2))},
    }
    depthwise = {"cout": row["cin"], "groups": row["cin"], "r": rng.choice((3, 5, 7))}
    stem = {"cin": 3, "hw": 224, "r": rng.choice((3, 7)), "cout": rng.choice((32, 64, 96))}
    return row | rng.choice(({},) * 17 + (depthwise, depthwise, stem))


def operands_of(row: Row) -> tuple[str, list[tuple[int, ...]]]:
    if row["suite"] == "linear":
        return row.get("dtype", "bfloat16"), [(row["m"], row["k"]), (row["n"], row["k"]), (row["n"],)]
    if row["suite"] == "attention":
        keys = (row["b"], row["kv_h"], row["sk"], row["d"])
        return "bfloat16", [(row["b"], row["h"], row["sq"], row["d"]), keys, keys]
    weight = (row["cout"], row["r"], row["r"], row["cin"] // row.get("groups", 1))
    return "float16", [(row["n"], row["hw"], row["hw"], row["cin"]), weight]


def calls_of(row: Row, arrays: list[Any]) -> dict[str, Call]:
    def both(theirs: Any, ours: Any, *arguments: Any) -> dict[str, Call]:
        return {"": functools.partial(theirs, *arguments), OURS: functools.partial(ours, *arguments)}

    def attend(backend: Any) -> Any:
        q, k, v = arrays
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=row["causal"], enable_gqa=True)

    if row["suite"] == "linear":
        return both(functional.linear, ridgeline.linear, *arrays)
    if row["suite"] == "conv":
        x, weight = (array.permute(0, 3, 1, 2) for array in arrays)
        settings = (None, row["stride"], row["r"] // 2, 1, row.get("groups", 1))
        return both(functional.conv2d, ridgeline.conv2d, x, weight, *settings)
    return {
        **{peer: functools.partial(attend, backend) for peer, backend in BACKENDS.items()},
        OURS: lambda: ridgeline.attention(*arrays, is_causal=row["causal"]),
    }


@functools.cache
def library() -> TorchLibrary:
    torch.backends.cudnn.benchmark = True
    return TorchLibrary(torch, "cuda:0", 0)


def prepare(job: tuple[Row, float]) -> Measurement:
    row, floor_us = job
    dtype, shapes = operands_of(row)

    def fresh_sets(count: int) -> list[dict[str, Call]]:
        pools = [
            library().normal((count, -(-torch.Size(shape).numel() // 256) * 256), dtype) for shape in shapes
        ]
        stacks = [
            pool[:, : torch.Size(shape).numel()].unflatten(1, shape)
            for pool, shape in zip(pools, shapes, strict=True)
        ]
        return [calls_of(row, list(arrays)) for arrays in zip(*stacks, strict=True)]

    # cuDNN compiles each attention, which can be done now. For a convolution it times candidate kernels,
    # which must wait until this process has the GPU to itself.
    if row["suite"] == "attention":
        fresh_sets(1)[0]["cudnn"]()
    library().synchronize()
    torch.cuda.empty_cache()

    def measure() -> None:
        read = sum(torch.Size(shape).numel() for shape in shapes) * getattr(torch, dtype).itemsize
        sets = fresh_sets(timing.operand_sets(find_device("cuda:0"), Cost(0, read, 0)))
        # No small kernel comes near its floor, and the graph need not be as long as that would make it.
        samples = timing.gpu_microseconds(library(), sets, (floor_us + 3) / 1e6, ROUNDS)
        times = {name: round(statistics.median(each), 2) for name, each in samples.items()}
        ours = times.pop(OURS)
        for peer, time in times.items():
            print(
                json.dumps(row | ({"peer": peer} if peer else {}) | {"us": time, "us_ridgeline": ours}),
                flush=True,
            )
        torch.cuda.empty_cache()

    return measure


def main() -> None:
    seed, count = map(int, sys.argv[1:])
    rng = random.Random(seed)
    rows = [
        row
        for index, (m, n, k) in enumerate(sampled_shapes(seed, count))
        for row in (
            {"suite": "linear", "m": m, "n": n, "k": k} | ({"dtype": "float32"} if index % 10 == 0 else {}),
            sampled_attention(rng),
            sampled_conv(rng),
        )
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
        floors = [op["us"] for op in ridgeline.simulate(file.name, kernels="roofline")["ops"]]
    measure_in_turns(prepare, [job for job in zip(rows, floors, strict=True) if job[1] < MOST_ROOFLINE_US])


if __name__ == "__main__":
    main()
