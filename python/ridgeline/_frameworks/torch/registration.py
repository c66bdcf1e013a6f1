"""Registers every schema as `torch.ops.ridgeline.NAME`, and as `NAME_out` if it has a result."""

from functools import partial
from typing import Any

import torch

from ridgeline import _native
from ridgeline._frameworks.torch import arguments, binding  # noqa: F401 - the operators call the extension.
from ridgeline._frameworks.torch.fake import fake_results
from ridgeline._frameworks.torch.gradients import GRADIENTS, Backward
from ridgeline._ops.options import OptionValues
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs, Schema
from ridgeline._quantized import Quantized

_library = torch.library.Library("ridgeline", "DEF")


def _define(operation: int, with_out: bool) -> Any:
    schema = SCHEMAS[operation]
    name = f"{schema.name}_out" if with_out else schema.name
    first_new = 1 if with_out else 0

    def unflatten(flat: Any) -> tuple[Inputs, Array | None, Attributes, OptionValues]:
        out, flat = (
            arguments.gather(flat, bool(schema.results[0].format_attribute)) if with_out else (None, flat)
        )
        inputs, attributes, options = arguments.unflatten_call(schema, flat)
        return inputs, out, attributes, options

    def run(*flat: Any) -> Any:
        results = _native.run_torch(operation, *unflatten(flat))
        results = results if type(results) is list else [results]
        return arguments.flatten_results(schema.results[first_new:], results[first_new:])

    def fake(*flat: Any) -> Any:
        return arguments.flatten_results(
            schema.results[first_new:], fake_results(operation, *unflatten(flat)[:3])
        )

    _library.define(name + arguments.signature(schema, with_out))
    for key in ("CPU", "CUDA"):
        _library.impl(name, run, key)
    operator = getattr(torch.ops.ridgeline, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    if not operator._schema.is_mutable:
        _register_autograd(schema, operator)
        torch.library.register_vmap(operator, partial(_sample_by_sample, operator), lib=_library)
    return operator


def _sample_by_sample(operator: Any, info: Any, axes: tuple[Any, ...], *flat: Any) -> tuple[Any, Any]:
    """The rule for `vmap`. PyTorch's own loop cannot stack absent results."""
    given = list(zip(flat, axes, strict=True))
    samples = [
        operator(*(value.select(axis, index) if type(axis) is int else value for value, axis in given))
        for index in range(info.batch_size)
    ]
    if not isinstance(samples[0], tuple):
        return torch.stack(samples), 0
    results = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*samples, strict=True))
    return results, tuple(None if result is None else 0 for result in results)


def _register_autograd(schema: Schema, operator: Any) -> None:
    """A call with no gradient still runs, and raises only if the backward pass reaches it."""
    rule = GRADIENTS.get(schema.name)
    positions = arguments.input_positions(schema)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arrays, attributes, ctx.options = arguments.unflatten_call(schema, inputs)
        ctx.quantized = schema.quantizes(attributes) or any(isinstance(array, Quantized) for array in arrays)
        if rule is None or ctx.quantized:
            return
        ctx.attributes = schema.named_attributes(attributes)
        ctx.shapes = tuple(None if array is None else array.shape for array in arrays)
        kept = rule.inputs_read(ctx.attributes)
        ctx.save_for_backward(*arrays[:kept], *[None] * (len(arrays) - kept))

    def backward(ctx: Any, gradient: Array, *_absent_parts: None) -> tuple[Array | None, ...]:
        if rule is None or ctx.quantized:
            which = "this operation" if rule is None else "a call with a quantised argument or result"
            raise RuntimeError(f"{schema.name}: {which} has no gradient")

        def matmul(a: Array, b: Array, out_dtype: str = "auto") -> Array:
            return call_operator(INDEX_OF["matmul"], (a, b), None, (out_dtype, "nn"), ctx.options)

        needed = tuple(ctx.needs_input_grad[position] for position in positions)
        gradients = rule.backward(
            Backward(ctx.saved_tensors, ctx.shapes, needed, ctx.attributes, matmul), gradient
        )
        by_position = dict(zip(positions, gradients, strict=False))
        return tuple(by_position.get(position) for position in range(len(ctx.needs_input_grad)))

    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


_WITHOUT_OUT = {
    operation: _define(operation, False)
    for operation, schema in enumerate(SCHEMAS)
    if not any(result.required for result in schema.results)
}
_WITH_OUT = {
    operation: _define(operation, True) for operation, schema in enumerate(SCHEMAS) if schema.results
}


def call_operator(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    """Takes and returns what `dispatch.call` does."""
    schema = SCHEMAS[operation]
    flat = (*arguments.flatten_inputs(schema, inputs), *attributes, *options)
    named = schema.named_attributes(attributes)
    if out is None:
        results = arguments.unflatten_results(schema.results, _WITHOUT_OUT[operation](*flat), named)
    else:
        returned = _WITH_OUT[operation](
            *arguments.spread(out, bool(schema.results[0].format_attribute)), *flat
        )
        results = [out, *arguments.unflatten_results(schema.results[1:], returned, named)]
    return results if len(results) > 1 else results[0] if results else None
