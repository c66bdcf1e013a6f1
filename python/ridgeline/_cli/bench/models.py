"""The workload of the `models` suite: a whole network, called as its user calls it."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ridgeline
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.networks import NETWORKS, build, inputs_of
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array

INDUCTOR = "inductor"
INDUCTOR_IN_A_GRAPH = "inductor, graph"
_FP8_ERROR_RATIO = 16  # E4M3 has four bits fewer than bfloat16.


def step(network: str, model: Callable[..., Any], **inputs: Array) -> Array:
    import torch

    with torch.no_grad():
        return NETWORKS[network].call(model, **inputs)


def error_ratios(network: str, model: Any, inputs: Operands, *results: Array) -> list[float]:
    """Returns each result's error against fp32, as a multiple of eager PyTorch's error."""
    import torch

    precise = torch.nn.Module.float(copy.deepcopy(model))
    wide = {name: array.float() if array.is_floating_point() else array for name, array in inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = step(network, precise, **wide)
    # In fp32, eager PyTorch's own error is zero, so the unit there is a relative error of 1e-5.
    usual = max(float((step(network, model, **inputs) - expected).norm()), 1e-5 * float(expected.norm()))
    return [float((result - expected).norm()) / usual for result in results]


def in_a_cuda_graph(torch: Any, call: Call) -> Call:
    """Replays the call with no guards and no copies, which is the most that a CUDA graph can gain."""
    graph = torch.cuda.CUDAGraph()
    results: list[Array] = []

    def replay() -> Array:
        if not results:
            call()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                results.append(call())
        graph.replay()
        return results[0]

    return replay


@functools.lru_cache(maxsize=1)
def _model(name: str, device: Any, dtype: str) -> Any:
    """Builds a network and resets Dynamo, which recompiles one function only a few times."""
    torch = installed("torch")
    torch.compiler.reset()
    return build(name, device, getattr(torch, dtype))


@dataclass(frozen=True)
class Model:
    """A call of a network.

    With several `steps`, a UNet runs a whole denoising loop, with guidance and DDIM.
    """

    network: str
    freeze: bool = False
    steps: int = 1
    dtype: str = "bfloat16"
    fp8: bool = False  # Inductor stays in `dtype`.

    @property
    def name(self) -> str:
        return (
            self.network
            + (f", {self.steps} steps" if self.steps > 1 else "")
            + (", frozen" if self.freeze else "")
            + (", fp8" if self.fp8 else "")
        )

    @property
    def cost(self) -> Cost:
        network = NETWORKS[self.network]
        return Cost(self.steps * network.flops, int(2 * self.steps * network.parameters), 0, self.fp8)

    def operands(self, library: Library) -> Operands:
        return inputs_of(self.network, library, self.dtype)

    def built(self, operands: Operands) -> Any:
        return _model(self.network, next(iter(operands.values())).device, self.dtype)

    def _ours(self, torch: Any, operands: Operands) -> Any:
        model = self.built(operands)
        if self.fp8:
            return ridgeline.accelerate(
                copy.deepcopy(model, {id(each): each for each in model.parameters()}), quantize="fp8_e4m3"
            )
        if hasattr(model, "set_experts_implementation") and hasattr(model.config, "num_experts_per_tok"):
            # As `accelerate` would, but on a copy of the modules, since the peers keep transformers' experts.
            model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
            model.set_experts_implementation("ridgeline")
        return torch.compile(model, backend="ridgeline", dynamic=False, options={"freeze": self.freeze})

    def _inductor(self, torch: Any, operands: Operands) -> Any:
        torch.backends.cudnn.benchmark = True
        # With Inductor's caches on, only the benchmark's first run would time a cold compile.
        torch.compiler.config.force_disable_caches = True
        options = {"triton.cudagraphs": self.steps > 1, "freezing": self.freeze}
        inductor = torch.compile(self.built(operands), dynamic=False, options=options)

        def frozen(*args: Any, **kwargs: Any) -> Any:
            """Dynamo must see the freezing setting too, not only Inductor."""
            with torch._inductor.config.patch(freezing=True):
                return inductor(*args, **kwargs)

        return frozen if self.freeze else inductor

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        torch = library.xp
        peer = (
            {"torch": self.built(operands)}
            if device.kind == "cpu"
            else {INDUCTOR: self._inductor(torch, operands)}
        )
        run = functools.partial(step, self.network) if self.steps == 1 else self._denoise
        models = {OURS: self._ours(torch, operands), **peer}
        calls: dict[str, Call] = {
            name: functools.partial(run, each, **operands) for name, each in models.items()
        }
        if INDUCTOR in calls and self.steps == 1:
            calls[INDUCTOR_IN_A_GRAPH] = in_a_cuda_graph(torch, calls[INDUCTOR])
        return calls

    def _denoise(
        self, model: Callable[..., Any], sample: Array, timestep: Array, **conditions: Array
    ) -> Array:
        scheduler = installed("diffusers").DDIMScheduler()
        scheduler.set_timesteps(self.steps)
        latents = sample[:1]
        for time, on_device in zip(scheduler.timesteps, scheduler.timesteps.to(timestep), strict=True):
            plain, guided = step(
                self.network, model, sample=latents.repeat(2, 1, 1, 1), timestep=on_device, **conditions
            ).chunk(2)
            latents = scheduler.step(plain + 7.5 * (guided - plain), time, latents).prev_sample
        return latents

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """A loop with random weights amplifies any difference, so only one step of it is judged."""
        one_step = (
            result if self.steps == 1 else step(self.network, self._ours(library.xp, operands), **operands)
        )
        return bool(result.isfinite().all()) and error_ratios(
            self.network, self.built(operands), operands, one_step
        )[0] <= (_FP8_ERROR_RATIO if self.fp8 else 2)

    def kernel(self, device: Device) -> str:
        return "torch.compile"
