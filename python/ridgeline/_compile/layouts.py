"""Restores eager PyTorch's strides wherever they could be observed.

Our kernels choose the strides of their results, and patterns remove copies. That is invisible to an operator
that reads only values. Every other reader, and the caller, gets its tensor through `with_strides`. No pattern
looks through that call, so it also keeps its argument in memory of its own.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ridgeline._compile.kernels import is_kernel
from ridgeline._compile.nodes import (
    Node,
    aten,
    calls,
    hint,
    insert,
    is_aten,
    is_random,
    is_tensor,
    same_sizes,
    size_arguments,
)
from ridgeline._compile.views import is_view, readers_of

# Views whose meaning, or whose success, depends on the strides.
READS_MEMORY = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias)
_STRIDED_VIEWS = (*READS_MEMORY, aten.view.dtype, aten.view_as_complex, aten.view_as_real)

# These operators, like views and pointwise ones, ignore their inputs' strides. One that is missing from this
# list costs at most a copy.
_READS_ONLY_VALUES = tuple(
    getattr(aten, name)
    for name in """
        _to_copy clone copy cat stack repeat flip roll tril triu constant_pad_nd reflection_pad2d
        replication_pad2d index _unsafe_index index_select gather embedding index_put index_copy
        slice_scatter select_scatter sum mean amax amin max min var var_mean std linalg_vector_norm any all
        argmax argmin cumsum sort topk _softmax _safe_softmax _log_softmax native_layer_norm _fused_rms_norm
        _native_batch_norm_legit_no_training gelu silu mish glu elu leaky_relu hardtanh hardswish
        hardsigmoid softplus _prelu_kernel masked_fill where mm addmm bmm baddbmm convolution
        max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d pixel_shuffle pixel_unshuffle sym_size
        zeros_like ones_like full_like new_zeros new_ones new_full
    """.split()  # noqa: SIM905
)


def with_strides(array: Any, strides: Sequence[int]) -> Any:
    """Returns the array with these strides, which must be those of a dense tensor.

    It copies only if it must.
    """
    is_real = type(array) is torch.Tensor
    # The stride of an axis of one element is never used.
    if same_sizes([array.storage_offset()], [0]) and all(
        same_sizes([own], [wanted]) or (is_real and size == 1)
        for size, own, wanted in zip(array.shape, array.stride(), strides, strict=True)
    ):
        return array.as_strided(array.shape, strides).detach() if is_real else array
    if is_real:
        return array.new_empty_strided(array.shape, strides).copy_(array)
    # Inductor would give the result of `copy_` the strides of its source.
    order = sorted(range(array.ndim), key=lambda axis: -hint(strides[axis]))
    ordered = array.permute(order).clone(memory_format=torch.contiguous_format)
    return ordered.permute([order.index(axis) for axis in range(array.ndim)])


def channels_last(images: Any) -> Any:
    """Makes images or videos channels-last.

    It also copies a slice of channels if that would align its pixels, as the fast kernels need.
    """
    aligned = images.stride(-1) % 8 == 0 or images.shape[1] % 8 != 0
    layout = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
    return images if images.stride(1) == 1 and aligned else images.contiguous(memory_format=layout)


def remember_eager_layouts(graph: Any) -> None:
    """Notes the eager layout of each tensor that is not a view.

    `replace` hands it on to a node's replacement.
    """
    for node in graph.nodes:
        if node.op == "call_function" and is_tensor(node) and not is_view(node):
            producer = node.args[0] if calls(node, operator.getitem) else node
            if is_aten(producer) and not producer.target._schema.is_mutable:
                node.meta["eager"] = node.meta["val"]


def make_results_channels_last(graph: Any) -> None:
    """Changes the remembered layout of each new image or video that the graph returns."""
    for node in graph.output_node().all_input_nodes:
        eager = node.meta.get("eager")
        if eager is not None and eager.ndim in (4, 5) and len(node.users) == 1:
            layout = torch.channels_last if eager.ndim == 4 else torch.channels_last_3d
            node.meta["eager"] = torch.empty_like(eager, memory_format=layout)


def _reads_only_values(node: Node) -> bool:
    if is_kernel(node) or calls(node, channels_last, with_strides, operator.getitem):
        return True
    if not is_aten(node) or is_random(node) or calls(node, *_STRIDED_VIEWS) or node.target._schema.is_mutable:
        return False
    return is_view(node) or torch.Tag.pointwise in node.target.tags or calls(node, *_READS_ONLY_VALUES)


def is_dense(tensor: Any) -> bool:
    """Whether the tensor has no gaps or overlaps. Symbolic sizes are judged by their hints, with no guard."""
    if tensor.layout != torch.strided or not same_sizes([tensor.storage_offset()], [0]):
        return False
    if has_free_unbacked_symbols(tensor):
        return bool(is_contiguous_or_false(tensor))
    shape, strides = ([hint(each) for each in sizes] for sizes in (tensor.shape, tensor.stride()))
    return bool(aten.is_non_overlapping_and_dense(torch.empty_strided(shape, strides, device="meta")))


def keep_observed_layouts(graph: Any) -> None:
    """Inserts `with_strides` before each observer: a reader that could notice a tensor's strides.

    An observer also sees a tensor through any views of it. Other readers take the tensor in any layout.
    """
    observers: set[Node] = set()
    for node in reversed(graph.nodes):
        seen_by = [user for user in node.users if user in observers]
        eager = node.meta.get("eager")
        if seen_by and eager is not None and is_dense(eager):
            following = node.next
            strides = size_arguments(following, eager.stride())
            restored = insert(following, with_strides, node, strides, like=eager)
            for user in seen_by:
                user.replace_input_with(node, restored)
        # A result that is not dense takes its strides from an operand, so that operand is observed in turn.
        elif seen_by and (eager is not None or is_view(node) or calls(node, operator.getitem)):
            observers.add(node)
        if not _reads_only_values(node):
            observers.add(node)


def is_observed(node: Node) -> bool:
    """Whether its memory may become a result of the graph, or be seen by an operator that reads strides."""
    return any(calls(reader, with_strides) for reader in readers_of(node))
