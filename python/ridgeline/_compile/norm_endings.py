"""Follows a norm's result through the casts, modulation and activation that our kernel can do as well."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ridgeline._compile.constants import is_about, is_number, number_of
from ridgeline._compile.fusion import activation_of
from ridgeline._compile.nodes import (
    Node,
    aten,
    dtype_of,
    is_tensor,
    only_user,
    operands,
    same_sizes,
    shape_of,
    value_of,
)
from ridgeline._compile.views import before_upcast, is_cast

_PLAIN = (torch.float16, torch.bfloat16, torch.float32)


class Ending(NamedTuple):
    """`result` is `activation(normalised * factor * weight + bias)`."""

    result: Node
    weight: Node = None
    bias: Node = None
    activation: str | None = None
    factor: Node | float = None

    def settings(self, x: Node) -> dict[str, Any]:
        """Returns the kernel's arguments, apart from the factor."""
        weight, bias, offset = self.weight, self.bias, 0.0
        for own, number in operands(weight, aten.add):
            if is_tensor(own) and is_number(number) and dtype_of(own) == dtype_of(weight):
                weight, offset = own, number_of(number)
                break
        # The fast kernels load both in one type.
        narrow = [before_upcast(each) for each in (weight, bias)]
        if len({dtype_of(each) for each in narrow if each is not None}) == 1:
            weight, bias = narrow
        dtype = None if dtype_of(self.result) == dtype_of(x) else dtype_of(self.result)
        return {
            "weight": weight,
            "bias": bias,
            "weight_offset": offset,
            "activation": self.activation,
            "dtype": dtype,
        }


def _other_operand(user: Node, function: Any, own: Node) -> Any:
    return next((other for one, other in operands(user, function) if one is own and other is not own), None)


def _extended(
    ending: Ending, user: Node, x: Node, suits: Callable[[Node], bool], takes_factor: bool
) -> Ending | None:
    if not is_tensor(user) or not same_sizes(shape_of(user), shape_of(x)) or dtype_of(user) not in _PLAIN:
        return None
    # A cast between the 16-bit types would round more than our kernel does.
    if dtype_of(user) != torch.float32 != dtype_of(x) != dtype_of(user):
        return None
    longer = ending._replace(result=user)
    if is_cast(user):
        return longer
    if ending.activation is not None:
        return None
    if name := activation_of(user):
        return longer._replace(activation=name)
    factor, term = (_other_operand(user, function, ending.result) for function in (aten.mul, aten.add))
    if is_about(term, 0):
        return longer
    if ending.bias is not None:
        return None
    if takes_factor and ending.factor is None and is_number(factor):
        return longer._replace(factor=factor)

    def is_operand(node: Node) -> bool:
        return (
            is_tensor(node)
            and value_of(node).device == value_of(x).device
            and dtype_of(node) in _PLAIN
            and suits(node)
        )

    if ending.weight is None and is_operand(factor):
        return longer._replace(weight=factor)
    return longer._replace(bias=term) if is_operand(term) else None


def last_ending(ending: Ending, x: Node, suits: Callable[[Node], bool], takes_factor: bool = False) -> Ending:
    """`suits` says whether a tensor can be the weight or the bias."""
    endings = [ending]
    while (user := only_user(endings[-1].result)) and (
        longer := _extended(endings[-1], user, x, suits, takes_factor)
    ):
        endings.append(longer)
    # A value that the program has rounded to 16 bits does not come out with more.
    dtypes = [dtype_of(each.result) for each in endings]
    narrow = next((dtype for dtype in dtypes if dtype != torch.float32), torch.float32)
    return next(each for each in reversed(endings) if dtype_of(each.result) == narrow)
