"""What `time_vllm.py` runs inside vLLM's worker, which imports this module before it loads the model."""

import re
import zlib
from collections import Counter
from typing import Any

import torch
from tracing import busy_ms, exported, synchronize
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_NAMESPACES = re.compile(r"void |(\w+|\(anonymous namespace\))::")
_DEVIATION = 0.02
_FP8_SCALE = 2.0**-10  # vLLM may round a scale to a power of two.


def _fill(_loader: Any, model: Any, _config: Any) -> None:
    """vLLM's own dummy values round to zero in FP8, so any kernels would agree on them."""
    for name, parameter in model.named_parameters():
        values = parameter.data
        if "norm" in name or "scale" in name:
            values.fill_(1 if "norm" in name else _FP8_SCALE)
            continue
        generator = torch.Generator(values.device).manual_seed(zlib.crc32(name.encode()))
        deviation = _DEVIATION / (_FP8_SCALE if values.dtype == torch.float8_e4m3fn else 1)
        values.copy_(
            torch.empty_like(values, dtype=torch.bfloat16).normal_(0, deviation, generator=generator)
        )


DummyModelLoader.load_weights = _fill


class Extension:
    def start_trace(self) -> None:
        self.tracer = torch.profiler.profile()
        self.tracer.start()

    def stop_trace(self) -> tuple[float, dict[str, int]]:
        """Returns the GPU's busy time, and the microseconds of the kernels that took longest."""
        synchronize()
        self.tracer.stop()
        trace, kernels = exported(self.tracer), Counter[str]()
        events, covered = [each for each in trace["traceEvents"] if each.get("cat") == "kernel"], 0.0
        # A kernel that starts early, and waits for the one before, counts only from that one's end.
        for begin, end, name in sorted(
            ((e["ts"], e["ts"] + e["dur"], e["name"]) for e in events), key=lambda each: each[1]
        ):
            kernels[_NAMESPACES.sub("", name)[:80]] += end - max(begin, covered)
            covered = end
        return busy_ms(trace), {name: round(time) for name, time in kernels.most_common(16)}
