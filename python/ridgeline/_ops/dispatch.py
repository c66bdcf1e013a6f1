"""Sends a call to the framework that its arrays belong to. No framework is imported before its user has."""

import importlib
import sys

from ridgeline._frameworks import profiling
from ridgeline._frameworks.arrays import checked_framework, framework_of
from ridgeline._frameworks.compiling import is_compiling, torch_is_imported
from ridgeline._frameworks.jax import eager
from ridgeline._native import try_direct
from ridgeline._ops.options import OptionValues, state
from ridgeline._ops.schema import INDEX_OF, SCHEMAS, Array, Attributes, Inputs
from ridgeline._prepared import unprepared
from ridgeline._quantized import wrapped
from ridgeline._reordered import Reordered, call_reordered

# Its result depends on the device, which a traced array does not show.
_TRANSFORM_FILTERS = INDEX_OF["transform_filters"]


def call(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> Array:
    """Returns None, the one result, or a list of several. A new quantised one is the tuple of its parts."""
    # Dynamo cannot trace into the extension, so it is shown the registered operator.
    if not is_compiling():
        if profiling.torch_profiler._is_profiler_enabled:
            with profiling.recording(operation, inputs, attributes):
                result = try_direct(operation, inputs, out, attributes, state.values)
                return (
                    _call_indirectly(operation, inputs, out, attributes)
                    if result is NotImplemented
                    else result
                )
        if (
            type(inputs[0]) in eager.concrete_types
            and out is None
            and operation != _TRANSFORM_FILTERS
            and eager.are_concrete(inputs)
        ):
            return eager.run(_traced_by_jax, inputs, operation, attributes, state.values)
        result = try_direct(operation, inputs, out, attributes, state.values)
        if result is not NotImplemented:
            return result
    return _call_indirectly(operation, inputs, out, attributes)


def _call_indirectly(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> Array:
    if isinstance(out, Reordered):
        raise TypeError(f"{SCHEMAS[operation].name}: out must not be in activation order")
    for argument in inputs:
        if isinstance(unprepared(argument), Reordered):
            return call_reordered(call, operation, inputs, out, attributes)
    return call_through_framework(operation, inputs, out, attributes, state.values)


def _traced_by_jax(inputs: Inputs, operation: int, attributes: Attributes, options: OptionValues) -> Array:
    results = call_through_framework(operation, inputs, None, attributes, options)
    return list(map(wrapped, results)) if type(results) is list else wrapped(results)


def call_through_framework(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    # A framework may launch a kernel that writes the weight just before ours, so it is no longer constant.
    inputs = tuple([unprepared(argument) for argument in inputs])
    if torch_is_imported():
        import torch

        if all(isinstance(array, torch.Tensor) for _, array in SCHEMAS[operation].arrays(inputs, out)):
            # Registering the operators would take most of a first call, so it waits until one is needed.
            if not is_compiling() and "ridgeline._frameworks.torch.binding" not in sys.modules:
                importlib.import_module("ridgeline._frameworks.torch.binding")
                if (result := try_direct(operation, inputs, out, attributes, options)) is not NotImplemented:
                    return result
            from ridgeline._frameworks.torch import operators

            return operators.call(operation, inputs, out, attributes, options)
    framework = _common_framework(operation, inputs, out)
    if framework == "jax":
        from ridgeline._frameworks.jax import gradients

        return gradients.call(operation, inputs, out, attributes, options)
    if framework == "mlx":
        from ridgeline._frameworks.mlx import copying, primitives

        return (primitives if primitives.extension() else copying).call(
            operation, inputs, out, attributes, options
        )
    from ridgeline._frameworks import ndarray

    return ndarray.call(operation, inputs, out, attributes, options)


def _common_framework(operation: int, inputs: Inputs, out: Array | None) -> str | None:
    schema = SCHEMAS[operation]
    arrays = schema.arrays(inputs, out)
    frameworks = [framework_of(array) for _, array in arrays]
    # JAX takes NumPy arrays wherever it takes its own.
    if "jax" in frameworks and set(frameworks) <= {"jax", "numpy"}:
        return "jax"
    for name, array in arrays:
        framework = checked_framework(schema.name, name, array)
        if framework != frameworks[0]:
            raise TypeError(
                f"{schema.name}: {name} is a {framework} array, "
                f"but must be a {frameworks[0]} array like {arrays[0][0]}"
            )
    return frameworks[0] if frameworks else None
