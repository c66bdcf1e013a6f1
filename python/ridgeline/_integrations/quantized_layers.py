"""PyTorch modules whose weights are `Quantized`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import ridgeline
from ridgeline._compile import kernels
from ridgeline._integrations.read_only import read_only
from ridgeline._integrations.transformers.experts import Gate
from ridgeline._ops.schema import Array
from ridgeline._prepared import standing_for, unprepared
from ridgeline._quantized import Quantized

# With more rows, the tensor cores bound a layer, so an FP8 weight's input is quantised too.
_MOST_ROWS_WITH_PLAIN_INPUT = 64


def fp8_input_settings(weight: Quantized, x: Array) -> dict[str, Any]:
    """The keywords with which `linear` or `moe` quantises x to suit the weight, where that is faster."""
    if weight.format != "fp8_e4m3" or x.numel() <= _MOST_ROWS_WITH_PLAIN_INPUT * x.shape[-1]:
        return {}
    return {"quantize_input": "fp8_e4m3", "input_block": (1, -1) if weight.block[1] == -1 else None}


class QuantizedWeight:
    """Holds a prepared weight. To `traced_with_weights`, it is a plain weight of `dtype`."""

    def __init__(self, weight: Quantized, dtype: Any) -> None:
        self.dtype = dtype
        self.weight: Quantized = unprepared(
            ridgeline.prepare(weight, "linear" if weight.ndim == 2 else "moe")
        )
        stacks = (
            weight.column_order is None and weight.block[0] != -1 and weight.shape[-2] % weight.block[0] == 0
        )
        parts = [
            part is not None and part.dtype for part in (weight.scales, weight.zeros, weight.global_scale)
        ]
        self.format = (weight.format, weight.block, *parts) if stacks else object()

    def example(self) -> Array:
        return torch.empty(self.weight.shape, dtype=self.dtype, device=self.weight.data.device)

    def value(self) -> Quantized:
        return self.weight

    def stack(self, weights: Sequence["QuantizedWeight"]) -> Quantized:
        if not hasattr(self, "_stacked"):
            self._stacked = QuantizedWeight(
                Quantized.concatenate([each.weight for each in weights]), self.dtype
            ).weight
            start = 0
            for each in weights:
                each.weight = self._stacked[start : (start := start + each.weight.shape[0])]
        return self._stacked

    def input_settings(self, x: Array) -> dict[str, Any]:
        return fp8_input_settings(self.weight, x) if x.is_cuda else {}


class QuantizedLayer(torch.nn.Module):  # type: ignore[misc]
    """While a step is traced, `weights` holds plain tensors instead."""

    def __init__(self, weights: Sequence[Quantized], biases: Sequence[Array | None], dtype: Any) -> None:
        super().__init__()
        self.weights: list[Any] = [QuantizedWeight(weight, dtype) for weight in weights]
        for index, bias in enumerate(biases):
            self.register_buffer(f"bias_{index}", None if bias is None else bias.detach())

    def _apply(self, function: Callable[[Array], Array], *arguments: Any, **keywords: Any) -> Any:
        """`to` moves the weights, and leaves their formats alone."""
        for index, held in enumerate(self.weights):
            like = function(torch.empty(0, dtype=held.dtype, device=held.weight.data.device))
            if (like.device, like.dtype) != (held.weight.data.device, held.dtype):
                self.weights[index] = QuantizedWeight(held.weight.to(like.device), like.dtype)
        return super()._apply(function, *arguments, **keywords)

    def _save_to_state_dict(self, *_: Any) -> None:
        raise RuntimeError(
            "ridgeline: quantised layers have no state_dict; save the model before calling accelerate"
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{list(held.weight.shape)} in {held.weight.format}" for held in self.weights)


class QuantizedLinear(QuantizedLayer):
    def __init__(self, weight: Quantized, bias: Array | None, dtype: Any) -> None:
        super().__init__([weight], [bias], dtype)
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Array:
        """A dequantised copy, for code that reads its layers' weights."""
        (held,) = self.weights
        return held if torch.is_tensor(held) else read_only(ridgeline.dequantize(held.weight).to(held.dtype))

    @property
    def bias(self) -> Array | None:
        return self.bias_0

    def forward(self, x: Array) -> Array:
        (held,) = self.weights
        if torch.is_tensor(held):
            return torch.nn.functional.linear(x, held, self.bias_0)
        return ridgeline.linear(x, standing_for(held.weight), self.bias_0, **held.input_settings(x))


class QuantizedExperts(QuantizedLayer):
    def __init__(
        self, weights: Sequence[Quantized], biases: Sequence[Array | None], dtype: Any, gate: Gate
    ) -> None:
        super().__init__(weights, biases, dtype)
        self.gate = gate

    def forward(self, hidden_states: Array, top_k_index: Array, top_k_weights: Array) -> Array:
        first, second = self.weights
        if torch.is_tensor(first):
            operator = kernels.OPERATORS[kernels.moe]
            return operator(
                hidden_states,
                first,
                second,
                top_k_index,
                top_k_weights,
                self.bias_0,
                self.bias_1,
                *self.gate,
                None,
                False,
            )
        return ridgeline.moe(
            hidden_states,
            standing_for(first.weight),
            standing_for(second.weight),
            top_k_index,
            top_k_weights,
            b_gate_up=self.bias_0,
            b_down=self.bias_1,
            **self.gate.keywords(),
            **first.input_settings(hidden_states),
        )
