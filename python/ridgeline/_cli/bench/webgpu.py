"""The workloads of the `webgpu` suite, whose peers differ from those on other devices."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ridgeline
from ridgeline._cli.bench.attention import Attention
from ridgeline._cli.bench.conv import Conv, channels_last
from ridgeline._cli.bench.libraries import Call, Library, TorchLibrary, installed
from ridgeline._cli.bench.models import step
from ridgeline._cli.bench.networks import NETWORKS, build, inputs_of
from ridgeline._cli.bench.random import SEED, Normals
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._frameworks.webgpu import array
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array


@dataclass(frozen=True)
class WebGpuAttention(Attention):
    """The peer is our own two matmuls, with our softmax in place between them."""

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        q, k, v = operands.values()
        zero, keys = ridgeline.to_device(np.zeros(1, q.dtype), "webgpu"), k.swapaxes(-1, -2)

        def unfused() -> Array:
            scores = ridgeline.addmm(zero, q, keys, alpha=self.size**-0.5, beta=0)
            return ridgeline.matmul(array.softmax(scores, out=scores), v)

        return {OURS: lambda: ridgeline.attention(q, k, v), "unfused": unfused}


@dataclass(frozen=True)
class WebGpuConv(Conv):
    """The weight is prepared, and the peer is our own direct convolution."""

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        x, weight = (
            channels_last(operands["x"]),
            ridgeline.prepare(channels_last(operands["weight"]), "conv2d"),
        )
        convolve = functools.partial(ridgeline.conv2d, x, weight, operands["bias"], *self._settings)
        return {
            OURS: lambda: convolve(algorithm=self.algorithm),
            "direct": lambda: convolve(algorithm="direct"),
        }


@dataclass(frozen=True)
class WebGpuNormals(Normals):
    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        key, shape = ridgeline.random.key(SEED, self.impl), (self.rows, self.columns)
        return {OURS: lambda: ridgeline.random.normal(key, shape, like=operands["like"])}

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        expected = ridgeline.random.normal(ridgeline.random.key(SEED, self.impl), result.shape)
        return bool((abs(result - expected) <= 2.0**-20 * np.maximum(abs(expected), 1)).all())


def _onnx_runtime(network: str, model: Any, inputs: Operands) -> dict[str, Call]:
    """Its WebGPU provider on the exported model, with its default graph optimisations."""
    runtime, provider, torch = (installed(name) for name in ("onnxruntime", "onnxruntime_ep_webgpu", "torch"))
    if None in (runtime, provider, installed("onnx")):
        return {}
    runtime.register_execution_provider_library("webgpu", provider.get_library_path())
    adapters = [each for each in runtime.get_ep_devices() if each.ep_name == provider.get_ep_name()]
    if not adapters:
        return {}
    options = runtime.SessionOptions()
    options.add_provider_for_devices(adapters[:1], {})
    wrapper = torch.nn.Module()
    wrapper.model = model
    wrapper.forward = lambda *arrays: step(network, model, **dict(zip(inputs, arrays, strict=True)))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.onnx")
        torch.onnx.export(
            wrapper.eval(), tuple(inputs.values()), path, input_names=list(inputs), dynamo=False
        )
        session = runtime.InferenceSession(path, options)
    arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
    return {"onnxruntime": lambda: session.run(None, arrays)}


@functools.lru_cache(maxsize=1)
def _model(network: str) -> Any:
    return build(network, "cpu", installed("torch").float16)


@dataclass(frozen=True)
class WebGpuUnet:
    """One step of a CPU model in float16, from inputs on the host to a result on the host."""

    network: str

    @property
    def name(self) -> str:
        return self.network

    @property
    def cost(self) -> Cost:
        return Cost(NETWORKS[self.network].flops, int(2 * NETWORKS[self.network].parameters), 0)

    def operands(self, library: Library) -> Operands:
        return inputs_of(self.network, TorchLibrary(installed("torch"), "cpu", 0), "float16")

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        model = _model(self.network)
        ours = installed("torch").compile(
            model, backend="ridgeline", dynamic=False, options={"device": "webgpu"}
        )
        return {
            OURS: lambda: step(self.network, ours, **operands),
            **_onnx_runtime(self.network, model, operands),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Against eager PyTorch in fp32."""
        torch = installed("torch")
        weights = {name: tensor.float() for name, tensor in _model(self.network).state_dict().items()}

        def in_fp32(*arguments: Any, **keywords: Any) -> Any:
            return torch.func.functional_call(_model(self.network), weights, arguments, keywords)

        inputs = {name: torch.tensor(values, dtype=torch.float32) for name, values in operands.items()}
        expected = step(self.network, in_fp32, **inputs).numpy()
        return bool(np.linalg.norm(result - expected) <= 0.005 * np.linalg.norm(expected))

    def kernel(self, device: Device) -> str:
        return "torch.compile"
