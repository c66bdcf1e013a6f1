"""The pattern that folds a batch norm into the convolution before it."""

from typing import Any

from ridgeline._compile import kernels
from ridgeline._compile.freezing import is_constant
from ridgeline._compile.fusion import is_bare
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    derive,
    dtype_of,
    first_result,
    insert,
    is_used_only_by,
    replace,
)


def _factors(variance: Any, gain: Any, epsilon: float) -> Any:
    return (variance.float() + epsilon).rsqrt() * (1 if gain is None else gain)


def _scaled_filters(weight: Any, variance: Any, gain: Any, epsilon: float) -> Any:
    return (weight * _factors(variance, gain, epsilon)[:, None, None, None]).to(weight.dtype)


def _shifted_bias(bias: Any, mean: Any, variance: Any, gain: Any, shift: Any, epsilon: float) -> Any:
    centred = (0 if bias is None else bias.float()) - mean.float()
    return centred * _factors(variance, gain, epsilon) + (0 if shift is None else shift)


def fold_batch_norm(node: Node) -> None:
    """Frozen weights are rescaled once. Otherwise the convolution's epilogue applies the factors."""
    given = arguments(node, aten._native_batch_norm_legit_no_training)
    if not given or (result := first_result(node)) is None:
        return
    conv, gain, shift, mean, variance, _, epsilon = given.values()
    if not (is_bare(conv, kernels.conv2d) and is_used_only_by(conv, node)) or dtype_of(conv) != dtype_of(
        result
    ):
        return
    if "gain" in conv.kwargs:
        return
    weight, bias = conv.kwargs["weight"], conv.kwargs["bias"]
    settings = {"bias": derive(node, _shifted_bias, bias, mean, variance, gain, shift, epsilon)}
    if all(map(is_constant, (weight, gain, variance))):
        settings["weight"] = derive(node, _scaled_filters, weight, variance, gain, epsilon)
    else:
        settings["gain"] = derive(node, _factors, variance, gain, epsilon)
    for derived in settings.values():
        derived.meta["name"] = "factors of batch_norm"
    replace(result, insert(node, kernels.conv2d, **{**conv.kwargs, **settings}, like=result))
