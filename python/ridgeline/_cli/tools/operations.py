"""Gives every operator its work: by a rule where there is one, and otherwise by an estimate."""

from ridgeline._cli.tools import operators, own_operators
from ridgeline._cli.tools.work import Arguments, Operation, Work, estimated, is_sound, tensors_in


def is_own(name: str) -> bool:
    return name.startswith(own_operators.PREFIX)


def _by_rule(name: str, arguments: Arguments) -> list[Work]:
    try:
        if is_own(name):
            return [own_operators.work_of(name, arguments)]
        return operators.works_of(name, arguments) if operators.is_known(name) else []
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return []


def operations_of(name: str, arguments: Arguments, results: Arguments = ()) -> list[Operation]:
    shapes = " ".join("x".join(map(str, tensor.shape)) for tensor in tensors_in(arguments)[:3])
    works = _by_rule(name, arguments)
    first, *bias = works if works and all(map(is_sound, works)) else [estimated(name, arguments, results)]
    return [Operation(name, shapes, first), *(Operation("bias", shapes, work) for work in bias)]
