"""A call's arguments and results as the flat tensors and scalars that a PyTorch operator takes.

An array that may be quantised is spread over the six fields of its `Parts`. A result that may be quantised
is three tensors. Whatever is absent is None.
"""

from collections.abc import Sequence
from typing import Any

from ridgeline._ops.options import OPTION_TYPES
from ridgeline._ops.schema import BLOCK_COLUMNS, Attributes, Inputs, ResultSpec, Schema
from ridgeline._quantized import Quantized, from_parts

_FIELDS = 6
_ARRAYS = 3


def spread(argument: Any, quantizable: bool) -> tuple[Any, ...]:
    if not quantizable:
        return (argument,)
    return argument._parts if isinstance(argument, Quantized) else (argument, None, None, "", 0, 0)


def gather(flat: Sequence[Any], quantizable: bool) -> tuple[Any, Sequence[Any]]:
    """Undoes `spread` for the first argument, and also returns the rest."""
    if not quantizable:
        return flat[0], flat[1:]
    return flat[0] if flat[1] is None else from_parts(tuple(flat[:_FIELDS])), flat[_FIELDS:]


def flatten_inputs(schema: Schema, inputs: Inputs) -> list[Any]:
    given = zip(schema.inputs, inputs, strict=True)
    return [field for spec, argument in given for field in spread(argument, spec.quantizable)]


def unflatten_call(schema: Schema, flat: Sequence[Any]) -> tuple[Inputs, Attributes, Any]:
    """The inputs, the attributes and the options."""
    inputs = []
    for spec in schema.inputs:
        argument, flat = gather(flat, spec.quantizable)
        inputs.append(argument)
    return tuple(inputs), tuple(flat[: len(schema.attributes)]), tuple(flat[len(schema.attributes) :])


def input_positions(schema: Schema) -> list[int]:
    """Where each input's first field is among the flat arguments."""
    widths = [_FIELDS if spec.quantizable else 1 for spec in schema.inputs]
    return [sum(widths[:index]) for index in range(len(widths))]


def flatten_results(specs: Sequence[ResultSpec], results: Sequence[Any]) -> Any:
    """As an operator returns them. `results` may lack the last ones."""
    flat: list[Any] = []
    for index, spec in enumerate(specs):
        result = results[index] if index < len(results) else None
        if spec.format_attribute:
            flat += result[:_ARRAYS] if type(result) is tuple else (result, None, None)
        else:
            flat.append(result)
    return tuple(flat) if len(flat) > 1 else flat[0] if flat else None


def unflatten_results(specs: Sequence[ResultSpec], returned: Any, attributes: dict[str, Any]) -> list[Any]:
    """Undoes `flatten_results`."""
    flat = returned if isinstance(returned, tuple | list) else (returned,)
    results = []
    for spec in specs:
        if spec.format_attribute and flat[1] is not None:
            format = attributes[spec.format_attribute]
            block = attributes.get(spec.block_attribute) or (1, BLOCK_COLUMNS[format])
            results.append((*flat[:_ARRAYS], format, *block))
        elif flat[0] is not None:
            results.append(flat[0])
        flat = flat[_ARRAYS if spec.format_attribute else 1 :]
    return results


def _array_parameters(name: str, quantizable: bool, optional: bool, written: bool) -> list[str]:
    def tensor(label: str, may_be_none: bool) -> str:
        return f"Tensor{f'({label}!)' if written else ''}{'?' if may_be_none else ''} {label}"

    if not quantizable:
        return [tensor(name, optional)]
    scheme = [f"str {name}_format_name", f"int {name}_block_rows", f"int {name}_block_columns"]
    return [
        tensor(name, optional),
        tensor(f"{name}_scales", True),
        tensor(f"{name}_global_scale", True),
        *scheme,
    ]


def signature(schema: Schema, with_out: bool) -> str:
    """In the language of `torch.library`. With `out`, the first result is a parameter, and comes first."""
    parameters, returned = [], schema.results
    if with_out:
        parameters += _array_parameters("out", bool(returned[0].format_attribute), False, True)
        returned = returned[1:]
    for spec in schema.inputs:
        parameters += _array_parameters(spec.name, spec.quantizable, spec.optional, spec.written)
    parameters += [f"{spec.type} {spec.name}" for spec in schema.attributes]
    parameters += [f"{kind.__name__} {name}" for name, kind in OPTION_TYPES.items()]
    count = sum(_ARRAYS if spec.format_attribute else 1 for spec in returned)
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})"
