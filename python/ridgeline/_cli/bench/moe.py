"""The workload of the `moe` suite."""

import random
from dataclasses import dataclass
from typing import Any, Literal

import ridgeline
from ridgeline import Quantized, _native
from ridgeline._cli.bench.deep_gemm_layer import DeepGemmLayer
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM, DEEP_GEMM_MASKED, installed_deep_gemm
from ridgeline._cli.bench.libraries import Call, Library
from ridgeline._cli.bench.quantized import WEIGHT_BYTES, described, random_weights
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.grouped import moe_attributes
from ridgeline._ops.options import state
from ridgeline._ops.schema import INDEX_OF, Array, describe

_ARRAYS = ("x", "w_gate_up", "w_down", "expert_ids", "expert_weights")


@dataclass(frozen=True)
class Moe:
    """An MoE layer with bfloat16 input and output, and uniformly random routing.

    With FP8 weights, x and the hidden layer are quantised in the call. With MXFP4 it is gpt-oss's layer.
    """

    tokens: int
    experts: int
    width: int
    hidden: int
    top_k: int
    weight: Literal["fp8_e4m3", "mxfp4"] = "fp8_e4m3"

    @property
    def name(self) -> str:
        return f"{self.tokens} x top-{self.top_k} of {self.experts} x {self.width}x{self.hidden}"

    @property
    def _in_fp8(self) -> bool:
        return self.weight == "fp8_e4m3"

    @property
    def _settings(self) -> dict[str, Any]:
        if self._in_fp8:
            return {"activation": "swiglu", "gate_layout": "first", "quantize_input": "fp8_e4m3"}
        return {"activation": ridgeline.SwiGLU(), "gate_layout": "interleaved", "quantize_input": None}

    @property
    def _choices(self) -> list[int]:
        rng = random.Random(0)
        return [expert for _ in range(self.tokens) for expert in rng.sample(range(self.experts), self.top_k)]

    @property
    def cost(self) -> Cost:
        values, activations = 3 * self.width * self.hidden, 2 * self.tokens * self.width
        weights = round(len(set(self._choices)) * values * WEIGHT_BYTES[self.weight])
        return Cost(2.0 * self.tokens * self.top_k * values, weights + activations, activations, self._in_fp8)

    def operands(self, library: Library) -> Operands:
        operands = {
            "x": library.normal((self.tokens, self.width), "bfloat16"),
            "w_gate_up": random_weights(library, self.experts, 2 * self.hidden, self.width, self.weight),
            "w_down": random_weights(library, self.experts, self.width, self.hidden, self.weight),
            "expert_ids": library.integers(self._choices).reshape(self.tokens, self.top_k),
            "expert_weights": abs(library.normal((self.tokens, self.top_k), "float32", 1 / self.top_k)),
            "out": library.empty((self.tokens, self.width), "bfloat16"),
        }
        if not self._in_fp8:
            operands["b_gate_up"] = library.normal((self.experts, 2 * self.hidden), "bfloat16", 0.1)
            operands["b_down"] = library.normal((self.experts, self.width), "bfloat16", 0.1)
        return operands

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        settings = self._settings
        calls: dict[str, Call] = {OURS: lambda: ridgeline.moe(**operands, **settings)}
        if self._in_fp8 and (peer := installed_deep_gemm(library, device)) is not None:
            # Each case has shapes of its own, and Dynamo recompiles one function only a few times.
            library.xp.compiler.reset()
            for name, masked in ((DEEP_GEMM, False), (DEEP_GEMM_MASKED, True)):
                calls[name] = DeepGemmLayer(library.xp, peer, masked, *(operands[name] for name in _ARRAYS))
        return calls

    def _expert_outputs(self, library: Library, operands: Operands, x: Array, expert: int) -> Array:
        def real(name: str) -> Array:
            whole = operands[name]
            part = Quantized(whole.data[expert], whole.scales[expert], self.weight, whole.block)
            return library.float64(ridgeline.dequantize(part))

        xp, projected = library.xp, x @ real("w_gate_up").T
        if self._in_fp8:
            gate, up = projected[:, : self.hidden], projected[:, self.hidden :]
            return (gate / (1 + xp.exp(-gate)) * up) @ real("w_down").T
        rule = self._settings["activation"]
        projected += library.float64(operands["b_gate_up"][expert])
        gate, up = (
            xp.clip(projected[:, ::2], None, rule.limit),
            xp.clip(projected[:, 1::2], -rule.limit, rule.limit),
        )
        hidden = gate / (1 + xp.exp(-rule.alpha * gate)) * (up + rule.up_offset)
        return hidden @ real("w_down").T + library.float64(operands["b_down"][expert])

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        """Checks every element against float64 with an unrounded hidden layer. A NaN fails.

        Rounding the hidden layer moves a result by about 3% of its row's RMS in FP8, and by 0.2% in bfloat16.
        """
        x = operands["x"]
        x = library.float64(ridgeline.dequantize(ridgeline.quantize(x, "fp8_e4m3")) if self._in_fp8 else x)
        expected, weights = library.xp.zeros_like(x), library.float64(operands["expert_weights"])
        for expert in set(self._choices):
            tokens, choices = library.xp.where(operands["expert_ids"] == expert)
            outputs = self._expert_outputs(library, operands, x[tokens], expert)
            expected[tokens] += weights[tokens, choices][:, None] * outputs
        bound = (0.25 if self._in_fp8 else 0.05) * (expected * expected).mean(1)[:, None] ** 0.5
        return bool((abs(library.float64(result) - expected) <= bound).all())

    def kernel(self, device: Device) -> str:
        """Names the kernel of the first GEMM."""
        place, slots = (device.kind, device.index), (self.tokens, self.top_k)
        x = describe((self.tokens, self.width), "bfloat16", *place)
        inputs = (
            x,
            described(device, (self.experts, 2 * self.hidden, self.width), self.weight),
            described(device, (self.experts, self.width, self.hidden), self.weight),
            describe(slots, "int32", *place),
            describe(slots, "float32", *place),
            *[None] * 5,
        )
        attributes = moe_attributes(out_dtype=None, **self._settings)
        return _native.kernels(INDEX_OF["moe"], inputs, x, attributes, state.values)[0][0]
