"""The workloads of the `generate` suite: a decoding step of transformers' `generate`, and `sample`."""

import copy
import gc
import time
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.timing import Steps
from ridgeline._cli.bench.workload import OURS, Case, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

_NAMES = (
    "model_type",
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def _configuration(*sizes: Any, **others: Any) -> dict[str, Any]:
    return dict(zip(_NAMES, sizes, strict=True)) | others


DECODERS = {
    "llama-3.1-8b": _configuration("llama", 128256, 32, 4096, 14336, 32, 8, 128),
    "qwen3-0.6b": _configuration("qwen3", 151936, 28, 1024, 3072, 16, 8, 128, tie_word_embeddings=True),
    "qwen3-30b-a3b, 8 layers": _configuration("qwen3_moe", 151936, 8, 2048, 768, 32, 4, 128, **_EXPERTS),
    "tiny": _configuration("llama", 512, 2, 64, 128, 4, 2, 16),
}
# The first steps of a call overlap the end of its prompt.
_UNTIMED_STEPS = 4


_built: dict[tuple[Any, ...], tuple[Any, Any]] = {}


def _models(*key: Any) -> tuple[Any, Any]:
    """Keeps one network at a time, and frees it before building the next."""
    if key not in _built:
        _built.clear()
        gc.collect()
        _built[key] = _build(*key)
    return _built[key]


def _build(name: str, device: Any, dtype: str) -> tuple[Any, Any]:
    """Returns the model as transformers has it, and accelerated. They share their random weights."""
    torch, transformers = installed("torch"), installed("transformers")
    settings = dict(DECODERS[name])
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), eos_token_id=None, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    return model, ridgeline.accelerate(copy.deepcopy(model, {id(each): each for each in model.parameters()}))


class _Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Array) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[: 1 + _UNTIMED_STEPS]


@dataclass(frozen=True)
class Generate:
    """Greedy decoding of `steps` tokens, whose mean context is `context`."""

    model: str
    batch: int
    context: int = 1024
    steps: int = 36
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.model}, batch {self.batch}"

    @property
    def cost(self) -> Cost:
        """Experts are taken to be chosen evenly."""
        settings = DECODERS[self.model]
        vocabulary, layers, width, hidden, heads, kv_heads, head_dim = (settings[name] for name in _NAMES[1:])
        experts, chosen = settings.get("num_experts", 1), settings.get("num_experts_per_tok", 1)
        touched = experts * (1 - (1 - chosen / experts) ** self.batch)
        shared = vocabulary * width + layers * 2 * (heads + kv_heads) * head_dim * width
        of_expert = layers * 3 * width * hidden
        cache = layers * self.batch * self.context * 2 * kv_heads * head_dim
        size = 4 if self.dtype == "float32" else 2
        return Cost(
            2 * self.batch * (shared + chosen * of_expert),
            int(size * (shared + touched * of_expert + cache)),
            0,
        )

    def operands(self, library: Library) -> Operands:
        vocabulary = DECODERS[self.model]["vocab_size"]
        shape = (self.batch, self.context - self.steps // 2)
        return {"prompts": library.normal(shape, "float32", vocabulary).long() % vocabulary}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        prompts = operands["prompts"]

        def generate(model: Any) -> Steps:
            clock = _Clock()
            tokens = model.generate(
                prompts,
                attention_mask=prompts * 0 + 1,
                max_new_tokens=self.steps,
                do_sample=False,
                streamer=clock,
            )
            return Steps(tokens, (clock.times[-1] - clock.times[0]) / (len(clock.times) - 1))

        usual, ours = _models(self.model, prompts.device, self.dtype)
        return {OURS: lambda: generate(ours), "transformers": lambda: generate(usual)}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Random weights leave near ties, so a token need only be nearly transformers' best."""
        tokens = result.value[-2:]
        with library.xp.no_grad():
            logits = _models(self.model, tokens.device, self.dtype)[0](
                tokens[:, :-1], logits_to_keep=self.steps
            ).logits.float()
        shortfall = logits.amax(-1) - logits.gather(-1, tokens[:, -self.steps :, None])[..., 0]
        return bool((shortfall <= 0.5 * logits.std(-1)).all())

    def kernel(self, device: Device) -> str:
        return "accelerate"


@dataclass(frozen=True)
class Sample:
    """Samples from normal logits of this standard deviation. The peer sorts, as transformers does."""

    rows: int
    vocabulary: int
    top_k: int = 0
    top_p: float = 0.9
    deviation: float = 1.0
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.vocabulary} {self.dtype}, top-p {self.top_p}" + (
            f", top-k {self.top_k}" if self.top_k else ""
        )

    @property
    def cost(self) -> Cost:
        return Cost(0, self.rows * self.vocabulary * (4 if self.dtype == "float32" else 2), 4 * self.rows)

    def operands(self, library: Library) -> Operands:
        return {"logits": library.normal((self.rows, self.vocabulary), self.dtype, self.deviation)}

    def _kept(self, logits: Array) -> tuple[Array, Array]:
        """Returns the sorted logits, with -inf for those that are cut, and their tokens."""
        values, tokens = (
            logits.float().topk(self.top_k) if self.top_k else logits.float().sort(descending=True)
        )
        probabilities = values.softmax(-1)
        return values.masked_fill(
            probabilities.cumsum(-1) - probabilities >= self.top_p, -float("inf")
        ), tokens

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        logits, key = operands["logits"], ridgeline.random.key(0)

        def by_sorting() -> Array:
            values, tokens = self._kept(logits)
            return tokens.gather(
                -1, (values - values.new_empty(values.shape).exponential_().log()).argmax(-1, True)
            )

        return {
            OURS: lambda: ridgeline.sample(logits, key, top_k=self.top_k, top_p=self.top_p),
            "torch": by_sorting,
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        values, _ = self._kept(operands["logits"])
        lowest = values.nan_to_num(neginf=float("inf")).amin(-1, True)
        return bool((operands["logits"].gather(-1, result.long()[:, None]) >= lowest - 1e-3).all())

    def kernel(self, device: Device) -> str:
        return "sample"


def generate_cases(device: Device, seed: int) -> list[Case]:
    if device.kind == "cpu":
        steps, samples = [Generate("tiny", 2, 64, 12, "float32")], [Sample(4, 32768)]
    else:
        steps = [Generate(model, batch) for model in DECODERS if model != "tiny" for batch in (1, 32)]
        samples = [
            Sample(128, 131072),
            Sample(1, 151936, 20, 0.95, 3.0, "bfloat16"),
            Sample(32, 128256, 0, 0.9, 3.0, "bfloat16"),
        ]
    return [
        *(Case("step", workload, measure="step", needs_torch=True) for workload in steps),
        *(Case("sample", workload, needs_torch=True) for workload in samples),
    ]
