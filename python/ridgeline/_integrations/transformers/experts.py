"""`moe` as an implementation of transformers' experts."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ridgeline._integrations.transformers.models import NAME
from ridgeline._integrations.transformers.probing import outside_modes
from ridgeline._operations import SwiGLU
from ridgeline._ops.gemm import linear
from ridgeline._ops.schema import Array


class Gate(NamedTuple):
    """What stands between an expert's two layers, as the last arguments of the operator `moe`."""

    activation: str
    layout: str = "first"
    swiglu: tuple[float, ...] = ()

    def keywords(self) -> dict[str, Any]:
        return {
            "activation": SwiGLU(*self.swiglu) if self.swiglu else self.activation,
            "gate_layout": self.layout,
        }


def _candidates(experts: Any) -> Iterator[Gate]:
    if not getattr(experts, "has_gate", True):
        yield from map(Gate, ("relu", "squared_relu", "silu", "gelu", "gelu_tanh"))
        return
    yield from itertools.starmap(
        Gate, itertools.product(("swiglu", "geglu", "geglu_tanh"), ("first", "interleaved"))
    )
    alphas, limits = (
        [
            float(value)
            for name, value in vars(experts).items()
            if name.endswith(ending) and type(value) in (int, float) and value > 0
        ]
        for ending in ("alpha", "limit")
    )
    for layout, alpha, limit, offset in itertools.product(
        ("first", "interleaved"), (1.0, *alphas), limits, (0.0, 1.0)
    ):
        yield Gate("swiglu", layout, (alpha, limit, offset))


def gate_of(experts: Any) -> Gate | None:
    """Finds which of our activations the module computes, by trying it on values of every magnitude."""
    return outside_modes(_tried_gate, experts)


def _tried_gate(experts: Any) -> Gate | None:
    import torch

    function = experts._apply_gate if getattr(experts, "has_gate", True) else experts.act_fn
    # Weights of the gate's own could differ by column, and may not be loaded yet.
    if getattr(experts, "has_post_expert_norm", False) or any(
        any(True for _ in child.parameters()) for child in experts.children()
    ):
        return None
    with torch.no_grad():
        magnitudes = torch.logspace(-1, 4, 64, dtype=torch.float32)[:, None]
        values = magnitudes * torch.arange(64 * 16, dtype=torch.float32).sin().view(64, 16)
        try:
            expected = function(values.clone())
        except (RuntimeError, ValueError):  # It needs the experts' own width or device.
            return None
        for gate in _candidates(experts):
            ours = linear(values, torch.eye(16, dtype=torch.float32), **gate.keywords())
            if (
                ours.shape == expected.shape
                and ((ours - expected).abs() <= 1e-5 * (expected.abs() + magnitudes)).all()
            ):
                return gate
    return None


def _traits(experts: Any) -> tuple[Any, ...]:
    return (
        type(getattr(experts, "act_fn", None)),
        getattr(experts, "alpha", None),
        getattr(experts, "limit", None),
    )


def _inspect(experts: Any) -> None:
    # Dynamo cannot trace the operator's definition.
    import ridgeline._compile.kernels  # noqa: F401

    experts._ridgeline_gate = _traits(experts), gate_of(experts)


def is_experts(module: Any) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def layers_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def _forward(experts: Any, hidden_states: Array, top_k_index: Array, top_k_weights: Array) -> Array:
    """What `moe` cannot do, or not fast, is left to transformers' grouped products."""
    import torch
    from transformers.integrations.moe import grouped_mm_experts_forward

    if not torch.compiler.is_dynamo_compiling() and getattr(experts, "_ridgeline_gate", [()])[0] != _traits(
        experts
    ):
        _inspect(experts)
    traits, gate = getattr(experts, "_ridgeline_gate", ((), None))
    weights = [getattr(experts, name) for name in layers_of(experts)]
    biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in layers_of(experts)]
    tensors = [hidden_states, top_k_weights, *weights, *[bias for bias in biases if bias is not None]]
    dtypes = (torch.bfloat16, torch.float16, *([torch.float32] if hidden_states.is_cpu else []))
    if (
        gate is None
        or traits != _traits(experts)
        or getattr(experts, "_is_expert_parallel", False)
        or hidden_states.device.type not in ("cpu", "cuda")
        or hidden_states.dtype not in dtypes
        or any(weight.dtype != hidden_states.dtype or hasattr(weight, "device_mesh") for weight in weights)
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    ):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    first, second = (weight.mT if experts.is_transposed else weight for weight in weights)
    return torch.ops.ridgeline_compiled.moe(
        hidden_states, first, second, top_k_index, top_k_weights, *biases, *gate, None, False
    )


def register(base: Any) -> None:
    """Registers it, and inspects the experts of each model that is built with it or switched to it."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, _forward)
    usual_check, usual_post_init = base.get_correct_experts_implementation, base.post_init

    def inspect_model(model: Any) -> None:
        for module in filter(is_experts, model.modules()):
            _inspect(module)

    @functools.wraps(usual_check)
    def get_correct_experts_implementation(model: Any, requested_experts: str | None) -> Any:
        if requested_experts == NAME:
            inspect_model(model)
        return usual_check(model, requested_experts)

    @functools.wraps(usual_post_init)
    def post_init(model: Any, *arguments: Any, **keywords: Any) -> None:
        usual_post_init(model, *arguments, **keywords)
        if model.config._experts_implementation == NAME:
            inspect_model(model)

    base.get_correct_experts_implementation, base.post_init = get_correct_experts_implementation, post_init
