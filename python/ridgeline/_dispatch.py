"""Sends a call to the framework that its arrays belong to. No framework is imported before its user has."""

import sys

from ridgeline._compiling import is_compiling, torch_is_imported
from ridgeline._native import try_torch
from ridgeline._options import OptionValues, state
from ridgeline._prepared import unprepared
from ridgeline._schema import SCHEMAS, Array, Attributes, Inputs

_ARRAY_TYPES = (
    ("torch", "Tensor"),
    ("numpy", "ndarray"),
    ("numpy", "generic"),
    ("cupy", "ndarray"),
    ("jax", "Array"),
)


def call(operation: int, inputs: Inputs, out: Array | None, attributes: Attributes) -> Array:
    """A new quantised result comes as the tuple of its parts."""
    # Dynamo cannot trace into the extension, so it is shown the registered operator.
    if not is_compiling():
        result = try_torch(operation, inputs, out, attributes, state.values)
        if result is not NotImplemented:
            return result
    return call_through_framework(operation, inputs, out, attributes, state.values)


def call_through_framework(
    operation: int, inputs: Inputs, out: Array | None, attributes: Attributes, options: OptionValues
) -> Array:
    # A framework may put a kernel that writes the weight just before ours, so it counts as constant no more.
    inputs = tuple([unprepared(argument) for argument in inputs])
    if torch_is_imported():
        import torch

        if all(isinstance(array, torch.Tensor) for _, array in SCHEMAS[operation].arrays(inputs, out)):
            from ridgeline._torch import operators

            return operators.call(operation, inputs, out, attributes, options)
    if _common_framework(operation, inputs, out) == "jax":
        from ridgeline import _jax

        return _jax.call(operation, inputs, out, attributes, options)
    from ridgeline import _ndarray

    return _ndarray.call(operation, inputs, out, attributes, options)


def framework_of(array: Array) -> str | None:
    for module, name in _ARRAY_TYPES:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return module
    return None


def _common_framework(operation: int, inputs: Inputs, out: Array | None) -> str | None:
    schema = SCHEMAS[operation]
    arrays = schema.arrays(inputs, out)
    frameworks = [framework_of(array) for _, array in arrays]
    # JAX takes NumPy arrays wherever it takes its own.
    if "jax" in frameworks and set(frameworks) <= {"jax", "numpy"}:
        return "jax"
    for (name, array), framework in zip(arrays, frameworks, strict=True):
        if framework is None:
            raise TypeError(
                f"{schema.name}: {name} is of type {type(array).__name__}, "
                "but must be a torch, NumPy, CuPy or JAX array"
            )
        if framework != frameworks[0]:
            raise TypeError(
                f"{schema.name}: {name} is a {framework} array, "
                f"but must be a {frameworks[0]} array like {arrays[0][0]}"
            )
    return frameworks[0] if frameworks else None
