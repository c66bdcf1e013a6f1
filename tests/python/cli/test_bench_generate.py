"""The suite `generate`."""

import pytest

pytest.importorskip("transformers")

from ridgeline._cli.bench import runner
from ridgeline._cli.bench.generate import Generate
from ridgeline._cli.bench.timing import Steps


def test_on_the_cpu():
    step, sample = runner.run(["generate"], "cpu", "", 1)["cases"]
    assert (step["correct"], step["measure"], step["against"]) == (True, "step", "transformers")
    assert 0 < step["floor_us"] < step["median_us"]["ridgeline"]
    assert (sample["correct"], sample["against"]) == (True, "torch")


def test_other_tokens_are_wrong():
    device, library = runner._choose_device("cpu", 0)
    workload = Generate("tiny", 2, 32, 8, "float32")
    operands = workload.operands(library)
    tokens = workload.contenders(library, device, operands)["ridgeline"]().value
    assert workload.is_right(library, operands, Steps(tokens, 0))
    assert not workload.is_right(library, operands, Steps((tokens + 1) % 512, 0))


def test_the_floor_of_llama():
    weights, cache = 8.03e9 - 128256 * 4096, 32 * 1024 * 2 * 8 * 128
    assert Generate("llama-3.1-8b", 32).cost.bytes_read == pytest.approx(2 * (weights + 32 * cache), 1e-3)
