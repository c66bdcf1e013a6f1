"""A linear layer that multiplies in FP8, and that adapters and offloading still take for PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch

import ridgeline
from ridgeline._compile import kernels  # noqa: F401 - it defines the operators.
from ridgeline._integrations.read_only import read_only
from ridgeline._ops.schema import Array

_BY_ROWS = (1, -1)
# Up to this length, the tensor cores' own accumulators add little to the error of rounding to FP8.
_LONGEST_FAST_SUM = 8192


class Fp8Linear(torch.nn.Linear):  # type: ignore[misc]
    """The weight and the input each have a scale for each row.

    `codes` holds bytes, so that no cast of the model changes them.
    """

    weight_dtype: Any

    @classmethod
    def convert(cls, layer: Any) -> None:
        """Changes the layer itself, so whatever holds it or has hooked it keeps working."""
        quantized = ridgeline.quantize(layer.weight.detach(), "fp8_e4m3", block=_BY_ROWS)
        layer.weight_dtype = layer.weight.dtype
        del layer.weight
        layer.codes = torch.nn.Parameter(quantized.data.view(torch.uint8), requires_grad=False)
        layer.register_buffer("weight_scale", quantized.scales)
        layer.__class__ = cls

    @property
    def weight(self) -> Array:
        """A dequantised copy, for code that reads its layers' weights."""
        values = self.codes.view(torch.float8_e4m3fn).float() * self.weight_scale
        return read_only(values.to(self.weight_dtype))

    def _apply(self, function: Callable[[Array], Array], recurse: bool = True) -> Any:
        scales = self._buffers["weight_scale"]
        super()._apply(function, recurse)
        self.weight_scale = scales.to(self.codes.device)
        self.weight_dtype = function(scales.new_empty(0, dtype=self.weight_dtype)).dtype
        return self

    def forward(self, x: Array) -> Array:
        codes, scales = torch.ops.ridgeline_compiled.quantize_rows(x)
        return torch.ops.ridgeline_compiled.scaled_linear(
            codes,
            scales,
            _BY_ROWS,
            self.codes,
            self.weight_scale,
            _BY_ROWS,
            self.bias,
            x.dtype,
            self.in_features <= _LONGEST_FAST_SUM,
            None,
            "first",
            None,
            None,
            None,
        )
