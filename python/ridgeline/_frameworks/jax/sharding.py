"""The types of a call's arguments and results on a mesh of devices.

JAX infers nothing about a custom call. Unless it is told otherwise, it takes a result to be the same on every
device, and then leaves out the sums over devices that gradients need.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from ridgeline._ops.schema import Array


def _mesh_of(arrays: Sequence[Array]) -> Any:
    """The abstract mesh that the arrays are typed with, or None if there is none."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _resharded(array: Array, *partitions: Any) -> Array:
    """Over explicit mesh axes. Along automatic ones, XLA gathers a custom call's arguments itself."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*partitions, *[None] * (array.ndim - len(partitions)))
    if sharding.spec == spec:
        return array
    mesh = sharding.mesh if isinstance(array, jax.core.Tracer) else array.sharding.mesh
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))


def aligned(function: str, arrays: Sequence[Array]) -> list[Array]:
    """The arrays, each whole along explicit mesh axes, and all varying over the same manual ones.

    JAX differentiates these casts itself, so a replicated argument's gradient is summed over the devices.
    """
    if _mesh_of(arrays) is None:
        return list(arrays)
    types = [jax.typeof(array).manual_axis_type for array in arrays]
    if any(kind.unreduced for kind in types):
        raise ValueError(f"{function}: an argument is unreduced, but must be summed over the devices first")
    axes = sorted({axis for kind in types for axis in kind.varying | kind.reduced}, key=str)
    results = []
    for array, kind in zip(arrays, types, strict=True):
        # One cast takes either axes that are reduced or axes that are invariant.
        array = jax.lax.pcast(_resharded(array), tuple(a for a in axes if a in kind.reduced), to="varying")
        invariant = tuple(axis for axis in axes if axis not in kind.varying | kind.reduced)
        results.append(jax.lax.pcast(array, invariant, to="varying"))
    return results


def call_on_mesh(
    function: str,
    launch: Callable[..., Sequence[Array]],
    launch_batch: Callable[..., Sequence[Array] | None] | None,
    results: Sequence[Any],
    arrays: Sequence[Array],
) -> Sequence[Array]:
    """Calls `launch(results, *arrays)`, with results that vary over the mesh axes that any array does.

    Under `vmap` it first tries `launch_batch(size, is_batched, arrays)`, and else loops over the samples.
    """
    typed = results
    if (mesh := _mesh_of(arrays)) is not None:
        arrays = aligned(function, arrays)
        sharding, kind = jax.NamedSharding(mesh, jax.P()), jax.typeof(arrays[0]).manual_axis_type
        typed = [
            jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding, manual_axis_type=kind)
            for result in results
        ]
    if (mesh is None and launch_batch is None) or not any(
        isinstance(array, jax.core.Tracer) for array in arrays
    ):
        return launch(typed, *arrays)

    def whole_batch(size: int, is_batched: Sequence[bool], *arrays: Array) -> tuple[Any, list[bool]]:
        """`vmap` hides how its axis lies on the mesh, so the types are worked out again once that shows."""
        batch_axes = jax.typeof(arrays[is_batched.index(True)]).sharding.spec.partitions[0]
        whole = aligned(function, arrays)

        def one_sample(samples: dict[int, Array]) -> Sequence[Array]:
            sample = [samples.get(*pair) for pair in enumerate(whole)]
            return call_on_mesh(function, launch, launch_batch, results, sample)

        stacked = None if launch_batch is None else launch_batch(size, is_batched, whole)
        if stacked is None:
            stacked = jax.lax.map(one_sample, {i: array for i, array in enumerate(whole) if is_batched[i]})
        return [_resharded(array, batch_axes) for array in stacked], [True] * len(results)

    mappable = jax.custom_batching.custom_vmap(partial(launch, typed))
    mappable.def_vmap(whole_batch)
    outputs: Sequence[Array] = mappable(*arrays)
    return outputs
