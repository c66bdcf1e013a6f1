"""Prints the error of FP8 attention on a language model's own activations.

fp8_attention_error.py MODEL TEXT_FILE [TOKENS]

An error is the norm of the difference from float64 attention, over the norm of that result. It runs on a GPU
if there is one.
"""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import ridgeline as rl

Attend = Callable[..., torch.Tensor]
sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)


def rounded(array: torch.Tensor) -> rl.Quantized:
    return rl.quantize(array, "fp8_e4m3", block=(-1, -1))


WAYS: dict[str, Attend] = {
    "bfloat16": rl.attention,
    "FP8 k and v": lambda q, k, v, **settings: rl.attention(q, rounded(k), rounded(v), **settings),
    "quantize_input": partial(rl.attention, quantize_input="fp8_e4m3"),
    "FP8 q, k and v": lambda *arrays, **settings: rl.attention(*map(rounded, arrays), **settings),
}


def main(name: str, text_file: str, tokens: str = "2048") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        Path(text_file).read_text(encoding="utf-8"), return_tensors="pt"
    )
    ids = ids.input_ids[:, : int(tokens)].to(device)
    errors: dict[str, list[float]] = defaultdict(list)

    def attend(
        way: str, _module: Any, *arrays: torch.Tensor, scaling: float, **_rest: Any
    ) -> tuple[torch.Tensor, None]:
        q, k, v = (array.bfloat16() for array in arrays[:3])
        got = WAYS[way](q, k, v, is_causal=True, scale=scaling)
        exact = sdpa(q.double(), k.double(), v.double(), is_causal=True, scale=scaling)
        errors[way].append(float((got - exact).norm() / exact.norm()))
        return got.float().transpose(1, 2), None

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map=device
    )
    for way in WAYS:
        transformers.AttentionInterface.register("measured", partial(attend, way))
        model.set_attn_implementation("measured")
        with torch.no_grad():
            perplexity = math.exp(model(ids, labels=ids).loss)
        median, worst = statistics.median(errors[way]), max(errors[way])
        print(f"{way}: median layer {median:.2%}, worst {worst:.2%}, perplexity {perplexity:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
