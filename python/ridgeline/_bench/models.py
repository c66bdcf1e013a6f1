"""The workload of the `models` suite: diffusers' own networks, with random weights."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ridgeline._bench.libraries import Call, Library, installed
from ridgeline._bench.workload import OURS, Cost, Operands
from ridgeline._devices import Device
from ridgeline._schema import Array

INDUCTOR = "inductor"


@dataclass(frozen=True)
class _Network:
    kind: str
    configuration: dict[str, Any]
    latent_side: int
    flops: float
    parameters: float


_NETWORKS = {
    "sd15": _Network("UNet2DConditionModel", {"cross_attention_dim": 768}, 64, 1.607e12, 8.6e8),
    "sdxl": _Network(
        "UNet2DConditionModel",
        {
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (320, 640, 1280),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        128,
        13.52e12,
        2.57e9,
    ),
    "vae": _Network(
        "AutoencoderKL",
        {
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
            "block_out_channels": (128, 256, 512, 512),
            "layers_per_block": 2,
        },
        64,
        2.51e12,
        4.9e7,
    ),
    "tiny": _Network(
        "UNet2DConditionModel",
        {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "block_out_channels": (32, 64),
            "layers_per_block": 1,
            "cross_attention_dim": 32,
        },
        16,
        4e8,
        8e5,
    ),
}


def build(name: str, device: Any, dtype: Any) -> Any:
    """Channels-last. Of the VAE, only the decoder."""
    import diffusers
    import torch

    network = _NETWORKS[name]
    with torch.device(device):
        model = getattr(diffusers, network.kind)(**network.configuration)
    model = model.decoder if name == "vae" else model
    return torch.nn.Module.to(model, dtype, memory_format=torch.channels_last).eval().requires_grad_(False)


def inputs_of(name: str, library: Library, dtype: str) -> Operands:
    """A UNet has a batch of two, for guidance."""
    network = _NETWORKS[name]
    side = network.latent_side
    if name == "vae":
        return {"sample": library.normal((1, 4, side, side), dtype)}
    inputs = {
        "sample": library.normal((2, 4, side, side), dtype),
        "timestep": library.integers([500])[0],
        "text": library.normal((2, 77, network.configuration["cross_attention_dim"]), dtype),
    }
    if name == "sdxl":
        inputs |= {"text_embeds": library.normal((2, 1280), dtype), "time_ids": library.normal((2, 6), dtype)}
    return inputs


def step(
    model: Callable[..., Any], sample: Array, timestep: Array = None, text: Array = None, **added: Array
) -> Array:
    import torch

    with torch.no_grad():
        if text is None:
            return model(sample)
        return model(sample, timestep, text, added_cond_kwargs=added or None, return_dict=False)[0]


def error_ratio(model: Any, inputs: Operands, result: Array) -> float:
    """The norm of the result's error against fp32, over that of PyTorch's own."""
    import torch

    precise = torch.nn.Module.float(copy.deepcopy(model))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = step(precise, **{name: array.float() for name, array in inputs.items()})
    # In fp32 PyTorch's own is zero, so there this is the error in hundred-thousandths.
    usual = max(float((step(model, **inputs) - expected).norm()), 1e-5 * float(expected.norm()))
    return float((result - expected).norm()) / usual


@functools.lru_cache(maxsize=1)
def _model(name: str, device: Any, dtype: Any) -> Any:
    """Dynamo compiles one function only a few times, so it starts afresh with each network."""
    installed("torch").compiler.reset()
    return build(name, device, dtype)


@dataclass(frozen=True)
class Model:
    """Several steps make a whole denoising loop, with guidance and DDIM."""

    network: str
    freeze: bool = False
    steps: int = 1
    dtype: str = "float16"

    @property
    def name(self) -> str:
        return (
            self.network
            + (f", {self.steps} steps" if self.steps > 1 else "")
            + (", frozen" if self.freeze else "")
        )

    @property
    def cost(self) -> Cost:
        network = _NETWORKS[self.network]
        return Cost(self.steps * network.flops, int(2 * self.steps * network.parameters), 0)

    def operands(self, library: Library) -> Operands:
        return inputs_of(self.network, library, self.dtype)

    def _built(self, operands: Operands) -> Any:
        return _model(self.network, operands["sample"].device, operands["sample"].dtype)

    def _ours(self, torch: Any, operands: Operands) -> Any:
        return torch.compile(
            self._built(operands), backend="ridgeline", dynamic=False, options={"freeze": self.freeze}
        )

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        torch, model = library.xp, self._built(operands)
        models = {OURS: self._ours(torch, operands)}
        if device.kind == "cpu":
            models["torch"] = model
        else:
            torch.backends.cudnn.benchmark = True
            # Or a first result would be cold only in the first run.
            torch.compiler.config.force_disable_caches = True
            # A single step is timed in the benchmark's own CUDA graph.
            options = {"triton.cudagraphs": self.steps > 1, "freezing": self.freeze}
            inductor = torch.compile(model, dynamic=False, options=options)

            def frozen_if_asked(*args: Any, **kwargs: Any) -> Any:
                """Dynamo, too, must see the setting."""
                with torch._inductor.config.patch(freezing=True):
                    return inductor(*args, **kwargs)

            models[INDUCTOR] = frozen_if_asked if self.freeze else inductor
        run = step if self.steps == 1 else self._denoise
        return {name: functools.partial(run, each, **operands) for name, each in models.items()}

    def _denoise(
        self, model: Callable[..., Any], sample: Array, timestep: Array, **conditions: Array
    ) -> Array:
        scheduler = installed("diffusers").DDIMScheduler()
        scheduler.set_timesteps(self.steps)
        latents = sample[:1]
        for time, on_device in zip(scheduler.timesteps, scheduler.timesteps.to(timestep), strict=True):
            plain, guided = step(model, latents.repeat(2, 1, 1, 1), on_device, **conditions).chunk(2)
            latents = scheduler.step(plain + 7.5 * (guided - plain), time, latents).prev_sample
        return latents

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """A loop with random weights amplifies any difference, so only one step of it is judged."""
        one_step = result if self.steps == 1 else step(self._ours(library.xp, operands), **operands)
        return bool(result.isfinite().all()) and error_ratio(self._built(operands), operands, one_step) <= 2

    def kernel(self, device: Device) -> str:
        return "torch.compile"
