"""Times vLLM with and without the plug-in, and compares their log-probabilities.

    python tools/tune/time_vllm.py llama-3.1-8b --engines default ridgeline
    python tools/tune/time_vllm.py qwen3-30b-a3b --fp8 --layers 4

The engines start side by side, so their weights must all fit the card, and are then timed one at a time. Each
prints a line of JSON. Weights are random, and the same in every engine. The engine `triton` is vLLM with its
other attention, and `eager` also has its CUDA kernels in place of Inductor's. They show how closely its own
back ends agree. An engine may also be a list of the plug-in's parts, such as `linear,norms`.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from turns import Measurement, measure_in_turns

from ridgeline._cli.bench.generate import DECODERS

MODELS = {name.partition(",")[0]: settings for name, settings in DECODERS.items()}
MODELS["qwen3-30b-a3b"] = MODELS["qwen3-30b-a3b"] | {"num_hidden_layers": 48}
ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
BATCHES = (1, 32)
# A step's time is the difference between a long run and a short one, whose mean context is 1024.
CONTEXT, SHORT, LONG = 952, 8, 136
PROMPT = 2048
COMPARED_TOKENS = 256
ROUNDS = 3
OWN_ENGINES: dict[str, dict[str, Any]] = {
    "default": {},
    "triton": {"attention_backend": "TRITON_ATTN"},
    "eager": {"attention_backend": "TRITON_ATTN", "enforce_eager": True},
}
FIRST_PORT = 29600  # Engines that start together could otherwise choose the same free port.
ENGINE_SETTINGS: dict[str, Any] = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 2 * PROMPT,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": PROMPT,
    "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
    "kv_cache_memory_bytes": 5 << 30,
    "gpu_memory_utilization": 0.01,  # It is unused beside a size for the cache, but is still checked.
    "worker_extension_cls": "vllm_worker.Extension",
}
# vLLM would otherwise report its use, and find its own address by way of a public one.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def configuration_of(model: str, layers: int | None, fp8: bool) -> dict[str, Any]:
    settings: dict[str, Any] = MODELS[model] | ({"num_hidden_layers": layers} if layers else {})
    settings |= {
        "architectures": [ARCHITECTURES[settings["model_type"]]],
        "max_position_embeddings": 2 * PROMPT,
    }
    if fp8:
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(settings["num_hidden_layers"])]
        settings["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *routers],
        }
    return settings


class Engine:
    def __init__(self, folder: Path, name: str) -> None:
        os.environ["VLLM_RIDGELINE"] = "0" if name in OWN_ENGINES else "1" if name == "ridgeline" else name
        import vllm

        self._sampling = vllm.SamplingParams
        self._llm = vllm.LLM(str(folder), **ENGINE_SETTINGS | OWN_ENGINES.get(name, {}))
        self._vocabulary = range(self._llm.llm_engine.model_config.get_vocab_size())
        self._random = random.Random(0)

    def fresh_prompts(self, count: int, length: int) -> list[dict[str, Any]]:
        return [{"prompt_token_ids": self._random.choices(self._vocabulary, k=length)} for _ in range(count)]

    def generate(self, prompts: list[dict[str, Any]], tokens: int, **others: Any) -> Any:
        sampling = self._sampling(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **others
        )
        return self._llm.generate(prompts, sampling, use_tqdm=False)

    def step_ms(self, prompts: list[dict[str, Any]]) -> float:
        def seconds(tokens: int) -> float:
            start = time.perf_counter()
            self.generate(prompts, tokens)
            return time.perf_counter() - start

        seconds(SHORT)  # This puts the prompts in the prefix cache.
        return round(
            1e3 * float(np.median([seconds(LONG) - seconds(SHORT) for _ in range(ROUNDS)])) / (LONG - SHORT),
            3,
        )

    def profiled(self, prompts: list[dict[str, Any]], tokens: int) -> Any:
        self._llm.collective_rpc("start_trace")
        self.generate(prompts, tokens)
        return self._llm.collective_rpc("stop_trace")[0]

    def log_probabilities(self) -> dict[str, list[Any]]:
        """Greedy runs part ways after any difference in rounding, so the decoded tokens come with theirs."""
        prompts = self.fresh_prompts(max(BATCHES), COMPARED_TOKENS)
        (whole,) = self.generate(prompts[:1], 1, prompt_logprobs=0)
        given = zip(whole.prompt_token_ids[1:], whole.prompt_logprobs[1:], strict=True)
        outputs = [result.outputs[0] for result in self.generate(prompts, 2, logprobs=0)]
        return {
            "prompt": [(token, found[token].logprob) for token, found in given],
            "decoding": [(each.token_ids, each.logprobs[1][each.token_ids[1]].logprob) for each in outputs],
        }


def prepare(job: tuple[Path, str, int]) -> Measurement:
    folder, name, port = job
    os.environ["VLLM_PORT"] = str(port)
    engine = Engine(folder, name)
    (folder / f"{name}.logprobs").write_text(json.dumps(engine.log_probabilities()))
    engine.profiled(engine.fresh_prompts(1, PROMPT), 1)

    def measure() -> None:
        line: dict[str, Any] = {"engine": name}
        for batch in BATCHES:
            prompts = engine.fresh_prompts(batch, CONTEXT)
            line[f"step_ms_{batch}"] = engine.step_ms(prompts)
            line[f"kernels_us_{batch}"] = engine.profiled(prompts, SHORT)[1]
        line["prompt_ms"], line["prompt_kernels_us"] = engine.profiled(engine.fresh_prompts(1, PROMPT), 1)
        print(json.dumps(line), flush=True)

    return measure


def differences(ours: dict[str, list[Any]], theirs: dict[str, list[Any]]) -> dict[str, Any]:
    """Compares the log-probabilities of the tokens on which both engines agree."""
    found = {}
    for phase in ours:
        pairs = zip(ours[phase], theirs[phase], strict=True)
        sizes = [abs(a - b) for (tokens, a), (others, b) in pairs if tokens == others]
        found[phase] = {"same_tokens": f"{len(sizes)} of {len(ours[phase])}"}
        if sizes:
            found[phase] |= {"mean": f"{np.mean(sizes):.2g}", "worst": f"{max(sizes):.2g}"}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--engines", nargs="+", default=["default", "triton", "ridgeline"])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--fp8", action="store_true")
    arguments = parser.parse_args()
    os.environ |= OFFLINE
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        configuration = configuration_of(arguments.model, arguments.layers, arguments.fp8)
        (folder / "config.json").write_text(json.dumps(configuration))
        measure_in_turns(
            prepare, [(folder, name, FIRST_PORT + 100 * i) for i, name in enumerate(arguments.engines)]
        )
        saved = {name: folder / f"{name}.logprobs" for name in arguments.engines}
        found = {name: json.loads(file.read_text()) for name, file in saved.items() if file.exists()}
    for name in list(found)[1:]:
        first = next(iter(found))
        print(json.dumps({"engine": name, "against": first} | differences(found[name], found[first])))


if __name__ == "__main__":
    main()
