"""The settings of an operation's epilogue. Pickles of `SwiGLU` name this module, so it keeps its place."""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class SwiGLU:
    """gpt-oss's clamped gate, with its values as the defaults.

    With `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, it gives
    `g * sigmoid(alpha * g) * (u + up_offset)`. `limit` may be infinite.
    """

    alpha: float = 1.702
    limit: float = 7.0
    up_offset: float = 1.0


PlainActivation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]
Activation: TypeAlias = PlainActivation | Literal["squared_relu", "swiglu", "geglu", "geglu_tanh"] | SwiGLU
GateLayout: TypeAlias = Literal["first", "second", "interleaved"]
