"""Patterns that remove what would stand in the way of a fusion, or of a CUDA graph."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from ridgeline._compile.constants import evaluated, is_about, unscaled
from ridgeline._compile.kernels import is_kernel
from ridgeline._compile.layouts import is_dense, is_observed
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    discard,
    dtype_of,
    insert,
    is_tensor,
    is_used_only_by,
    replace,
    same_sizes,
    shape_of,
    size_arguments,
    value_of,
)
from ridgeline._compile.views import behind_views, is_cast, is_copy, is_view

_REPEATABLE = (aten.silu, aten.relu, aten.gelu, aten.sigmoid, aten.tanh, aten.reshape)


def compute_size_from_inputs(node: Node) -> None:
    """Computes a size from the graph's inputs, so that the tensor it was read from has one user fewer."""
    if not calls(node, aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset):
        return
    if node.args[0].op != "placeholder" and not has_free_unbacked_symbols(value_of(node)):
        (size,) = size_arguments(node, [value_of(node)])
        for user in list(node.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda each: size if each is node else each
            )
        discard(node)


def relax_as_strided(node: Node) -> None:
    """Replaces an `as_strided` with a clone if it changes only the strides of axes of size 1.

    Global pooling emits such calls, and their values do not depend on the memory layout.
    """
    given = arguments(node, aten.as_strided)
    if (
        not given
        or not is_used_only_by(given["self"], node)
        or is_view(given["self"])
        or given["self"].op == "placeholder"
    ):
        return
    before, after = value_of(given["self"]), value_of(node)
    if (
        same_sizes((*before.shape, 0), (*after.shape, after.storage_offset()))
        and is_dense(before)
        and all(
            same_sizes([size], [1]) or same_sizes([old], [new])
            for size, old, new in zip(before.shape, before.stride(), after.stride(), strict=True)
        )
    ):
        replace(node, insert(node, aten.clone.default, given["self"], like=node))


def relax_view(node: Node) -> None:
    """Replaces `view` with `reshape`, which copies if our result has a layout that `view` refuses."""
    if calls(node, aten.view.default, aten._unsafe_view):
        node.target = aten.reshape.default


def _unchanged(node: Node) -> Node | None:
    """Returns the operand that has the same values as the node, if there is one."""
    if is_copy(node):
        return node.args[0]
    if is_cast(node) and is_cast(wide := node.args[0]) and dtype_of(wide).itemsize > dtype_of(node).itemsize:
        return wide.args[0]
    scaling = unscaled(node)
    return scaling[0] if scaling and is_about(scaling[1], 1) else None


def drop_identity(node: Node) -> None:
    """Removes a copy, a multiplication by 1, or an upcast that is cast straight back."""
    source = _unchanged(node)
    if not is_tensor(source) or not same_sizes(shape_of(source), shape_of(node)):
        return
    if (dtype_of(source), value_of(source).device) != (dtype_of(node), value_of(node).device):
        return
    # An observed tensor (see layouts.py) needs memory of its own. It can take over the result of one of our
    # kernels if nothing else reads that result.
    chain = behind_views(source, node)
    if not is_observed(node) or (chain and is_kernel(chain[0])):
        replace(node, source)


def rejoin_slices(node: Node) -> None:
    """Removes a concatenation that only puts an array's slices back together."""
    given = arguments(node, aten.cat)
    slices = [arguments(part, aten.slice) for part in given.get("tensors", ())]
    if not slices or not all(slices) or is_observed(node):
        return
    whole, rank, start = slices[0]["self"], value_of(node).ndim, 0
    for part, each in zip(given["tensors"], slices, strict=True):
        if (each["self"], each["dim"] % rank, each["step"]) != (
            whole,
            given["dim"] % rank,
            1,
        ) or not same_sizes([0 if each["start"] is None else value_of(each["start"])], [start]):
            return
        start = start + shape_of(part)[given["dim"]]
    if same_sizes(shape_of(whole), shape_of(node)):
        replace(node, whole)


def share_repeated(node: Node, seen: dict[Any, Node]) -> None:
    """Eliminates common subexpressions among activations and reshapes.

    Each block of a UNet activates the same time embedding, and sibling layers flatten the same input.
    """
    if not calls(node, *_REPEATABLE):
        return
    settings = tuple(map(str, shape_of(node))) if calls(node, aten.reshape) else tuple(node.kwargs.items())
    first: Node = seen.setdefault((node.target, node.args[0], settings), node)
    if first is not node and not first._erased and not is_observed(node):
        replace(node, first)


def keep_constant_on_device(node: Node) -> None:
    """Avoids the host copy in `torch.tensor([step], device="cuda")`, which a CUDA graph cannot record."""
    if not calls(node, aten._to_copy) or not value_of(node).is_cuda or not value_of(node.args[0]).is_cpu:
        return
    source, module = node.args[0], node.graph.owning_module
    if (constant := evaluated(source)) is not None:
        name = f"{node.name}_on_device"
        module.register_buffer(name, constant.to(value_of(node).device))
        with node.graph.inserting_before(node):
            held = node.graph.get_attr(name)
        held.meta["val"] = value_of(source).to(value_of(node).device)
        node.replace_input_with(source, held)
        return
    single = source.args[0][0] if calls(source, aten.stack) and len(source.args[0]) == 1 else source
    if calls(single, aten.scalar_tensor) and dtype_of(single) == dtype_of(node):
        settings = {"dtype": dtype_of(node), "device": value_of(node).device}
        replace(
            node, insert(node, aten.full.default, list(shape_of(node)), single.args[0], **settings, like=node)
        )
