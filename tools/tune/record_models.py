"""Profiles transformers' networks with random weights, for tests/data/models.

record_models.py FOLDER [MODEL ...] leaves an eager trace of each, and prints its times. By default,
of those that no fit sees.
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tracing import busy_ms, trace_of
from turns import Measurement, measure_in_turns

DEVICE = "cuda"


class Network(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # The shape of the input tokens or images.
    dtype: str = "float16"
    settings: dict[str, Any] | None = None
    channels_last: bool = True


def _decoder(width: int, layers: int = 4, **others: Any) -> dict[str, Any]:
    return {
        **{"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers},
        **{"num_attention_heads": width // 128, "num_key_value_heads": width // 512, "vocab_size": 32000},
        **others,
    }


_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 6}
# Under torch.compile, transformers makes masks that an eager run does without, but only for names it knows.
_UNMASKED: dict[str, Any] = {"attn_implementation": "unmasked"}
_EAGER: dict[str, Any] = {"attn_implementation": "eager"}

NETWORKS = {
    "bert": Network("bert", (32, 128)),
    "bert_unfused": Network("bert", (8, 512), "bfloat16", _EAGER),
    "bert_fp32": Network("bert", (8, 128), "float32"),
    "gpt2": Network("gpt2", (8, 1024)),
    "t5": Network("t5", (16, 256), "bfloat16"),
    "qwen3": Network("qwen3", (2, 512), "bfloat16", _decoder(2048)),
    "mistral": Network("mistral", (2, 4096), "bfloat16", _decoder(4096, 2)),
    "llama_short": Network("llama", (4, 8), "bfloat16", _decoder(4096)),
    "llama_unfused": Network("llama", (1, 1024), "bfloat16", _decoder(2048, **_EAGER)),
    "gpt_neox": Network("gpt_neox", (4, 512), "float16", _LARGE),
    "vit": Network("vit", (32, 3, 224, 224)),
    "clip_vision": Network("clip_vision_model", (4, 3, 224, 224)),
    "swin": Network("swin", (16, 3, 224, 224)),
    "convnext": Network("convnext", (32, 3, 224, 224)),
    "mobilenet": Network("mobilenet_v2", (64, 3, 224, 224)),
    "resnet_planes": Network("resnet", (16, 3, 224, 224), channels_last=False),
    "resnet_single": Network("resnet", (1, 3, 224, 224), "bfloat16"),
    "regnet": Network("regnet", (16, 3, 224, 224)),
    "segformer": Network("segformer", (4, 3, 512, 512), channels_last=False),
    "bit": Network("bit", (16, 3, 224, 224), channels_last=False),
    "roberta": Network("roberta", (16, 384), "bfloat16", _LARGE | _UNMASKED),
    "distilbert": Network("distilbert", (64, 64), "float16", _UNMASKED),
    "opt": Network("opt", (4, 1024), "float16", _UNMASKED),
    "qwen2": Network("qwen2", (1, 2048), "bfloat16", _decoder(3584, **_UNMASKED)),
    "phi3": Network("phi3", (8, 256), "bfloat16", _decoder(3072, pad_token_id=0, **_UNMASKED)),
    "granite_short": Network("granite", (2, 16), "bfloat16", _decoder(5120, **_UNMASKED)),
    "dinov2": Network("dinov2", (16, 3, 224, 224), "float16", _UNMASKED),
    "siglip_vision": Network("siglip_vision_model", (48, 3, 224, 224), "bfloat16", _UNMASKED),
    "mobilenet_v1": Network("mobilenet_v1", (32, 3, 224, 224)),
    "resnet34": Network(
        "resnet", (48, 3, 256, 256), "float16", {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
    ),
    "convnextv2": Network("convnextv2", (8, 3, 256, 256), "bfloat16"),
    "poolformer": Network("poolformer", (32, 3, 224, 224), channels_last=False),
    "electra": Network("electra", (24, 256), "float16", _LARGE | _UNMASKED),
    "albert": Network("albert", (4, 512), "bfloat16", {"num_hidden_layers": 4, **_UNMASKED}),
    "gemma": Network("gemma", (2, 1024), "bfloat16", _decoder(2560, **_UNMASKED)),
    "olmo2": Network("olmo2", (1, 4096), "bfloat16", _decoder(4096, 2, **_UNMASKED)),
    "starcoder2": Network("starcoder2", (16, 128), "float16", _decoder(1536, **_UNMASKED)),
    "stablelm_short": Network("stablelm", (8, 4), "bfloat16", _decoder(6144, **_UNMASKED)),
    "deit": Network("deit", (64, 3, 224, 224), "bfloat16", _UNMASKED),
    "ijepa": Network("ijepa", (12, 3, 224, 224), "float16", _LARGE | _UNMASKED),
    "mobilevit": Network("mobilevit", (32, 3, 256, 256)),
    "cvt": Network("cvt", (32, 3, 224, 224)),
    "focalnet": Network("focalnet", (16, 3, 224, 224)),
    "efficientnet": Network(
        "efficientnet",
        (32, 3, 224, 224),
        "float16",
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    ),
}
# No fit sees these, so that they show the simulator's error.
UNSEEN = {
    "camembert": Network("camembert", (20, 192), "bfloat16", _UNMASKED),
    "gpt_bigcode": Network("gpt_bigcode", (6, 896), "float16", _UNMASKED),
    "nemotron": Network("nemotron", (3, 640), "bfloat16", _decoder(3072, **_UNMASKED)),
    "glm": Network("glm", (1, 2560), "float16", _decoder(2048, pad_token_id=0, **_UNMASKED)),
    "helium": Network("helium", (12, 320), "bfloat16", _decoder(2560, **_UNMASKED)),
    "olmo_short": Network("olmo", (6, 8), "bfloat16", _decoder(3584, **_UNMASKED)),
    "data2vec_vision": Network("data2vec-vision", (24, 3, 224, 224), "bfloat16"),
    "yolos": Network("yolos", (2, 3, 512, 864), "float16", _UNMASKED),
    "pvt": Network("pvt", (24, 3, 224, 224)),
    "hiera": Network("hiera", (16, 3, 224, 224)),
    "swiftformer": Network("swiftformer", (64, 3, 224, 224)),
    "resnet152": Network("resnet", (12, 3, 320, 320), "float16", {"depths": [3, 8, 36, 3]}),
}


def build(network: Network) -> tuple[Any, dict[str, Any]]:
    settings, dtype = dict(network.settings or {}), getattr(torch, network.dtype)
    attention = settings.pop("attn_implementation", None)
    if attention == "unmasked":
        transformers.AttentionInterface.register(attention, transformers.AttentionInterface()["sdpa"])
    configuration = transformers.AutoConfig.for_model(network.kind, **settings)
    configuration.use_cache = False
    with torch.device(DEVICE):
        model = transformers.AutoModel.from_config(configuration, attn_implementation=attention).to(dtype)
        model.eval().requires_grad_(False)
        if len(network.shape) == 2:
            names = ("input_ids", "decoder_input_ids")[: 1 + configuration.is_encoder_decoder]
            return model, {name: torch.randint(1000, network.shape) for name in names}
        layout = torch.channels_last if network.channels_last else torch.contiguous_format
        images = torch.randn(network.shape, dtype=dtype).to(memory_format=layout)
        return model.to(memory_format=layout), {"pixel_values": images}


def prepare(job: tuple[str, Path]) -> Measurement:
    torch.set_grad_enabled(False)
    name, folder = job
    model, inputs = build((NETWORKS | UNSEEN)[name])
    compiled = torch.compile(
        lambda: model(**inputs)[0], backend="ridgeline", dynamic=False, options={"inductor": False}
    )
    for _ in range(3):
        compiled()
    trace_of(compiled)
    torch.cuda.empty_cache()

    def measure() -> None:
        torch.backends.cudnn.benchmark = True
        for _ in range(3):
            model(**inputs)
        torch.cuda.synchronize()
        traces = {"": trace_of(lambda: model(**inputs))}
        torch.backends.cudnn.benchmark = False
        compiled()
        torch.cuda.synchronize()
        traces["_ridgeline"] = trace_of(compiled)
        for suffix, trace in traces.items():
            (folder / f"{name}{suffix}.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), 3))
        print(
            json.dumps({"model": name} | {f"ms{key}": busy_ms(trace) for key, trace in traces.items()}),
            flush=True,
        )
        torch.cuda.empty_cache()

    return measure


if __name__ == "__main__":
    measure_in_turns(prepare, [(name, Path(sys.argv[1])) for name in sys.argv[2:] or UNSEEN])
