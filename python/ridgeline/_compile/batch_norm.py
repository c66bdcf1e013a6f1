"""The pattern that folds a batch norm into the weights of the convolution before it."""

import math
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
    hint,
    insert,
    is_used_only_by,
    replace,
    shape_of,
)


def _factors(variance: Any, gain: Any, epsilon: float) -> Any:
    return (variance.float() + epsilon).rsqrt() * (1 if gain is None else gain)


def _scaled_filters(weight: Any, variance: Any, gain: Any, epsilon: float) -> Any:
    return (weight * _factors(variance, gain, epsilon)[:, None, None, None]).to(weight.dtype)


def _shifted_bias(bias: Any, mean: Any, variance: Any, gain: Any, shift: Any, epsilon: float) -> Any:
    centred = (0 if bias is None else bias.float()) - mean.float()
    return centred * _factors(variance, gain, epsilon) + (0 if shift is None else shift)


def _size(node: Node) -> int:
    return math.prod(map(hint, shape_of(node)))


def fold_batch_norm(node: Node) -> None:
    """Weights that are not frozen are rescaled in each call.

    That pays only if they are smaller than the result.
    """
    given = arguments(node, aten._native_batch_norm_legit_no_training)
    if not given or (result := first_result(node)) is None:
        return
    conv, gain, shift, mean, variance, _, epsilon = given.values()
    if not (is_bare(conv, kernels.conv2d) and is_used_only_by(conv, node)) or dtype_of(conv) != dtype_of(
        result
    ):
        return
    weight, bias = conv.kwargs["weight"], conv.kwargs["bias"]
    if not all(map(is_constant, (weight, bias, gain, shift, mean, variance))) and 2 * _size(weight) > _size(
        conv
    ):
        return
    bias = derive(node, _shifted_bias, bias, mean, variance, gain, shift, epsilon)
    weight = derive(node, _scaled_filters, weight, variance, gain, epsilon)
    for derived in (bias, weight):
        derived.meta["name"] = "scaling of weights by batch_norm"
    replace(
        result, insert(node, kernels.conv2d, **{**conv.kwargs, "weight": weight, "bias": bias}, like=result)
    )
