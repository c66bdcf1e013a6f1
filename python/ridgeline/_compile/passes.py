"""The order in which the patterns run."""

from functools import partial
from typing import Any

from ridgeline._compile import (
    cleanup,
    concatenation,
    convolutions,
    freezing,
    fusion,
    gating,
    joining,
    layouts,
    norms,
    quantizing,
    rotary,
    routing,
)
from ridgeline._compile.attention import lower_fused_attention
from ridgeline._compile.batch_norm import fold_batch_norm
from ridgeline._compile.idioms import IDIOMS
from ridgeline._compile.kernels import attention, call_as_function, is_kernel
from ridgeline._compile.matmuls import MATMULS
from ridgeline._compile.nodes import discard, hint, rewrite, shape_of
from ridgeline._compile.unfused_attention import recognise_attention

_LEAST_FP8_KEYS = 8192
_FP8_HEAD = 128


def _sweep(graph: Any) -> None:
    """Removes dead nodes, since a pattern that gives up may leave views that nothing reads."""
    for node in reversed(graph.nodes):
        if node.op == "call_function":
            discard(node)


def lower(graph: Any, beside_inductor: bool = True, channels_last: bool = False) -> None:
    """Calls our kernels wherever that is faster, by default even if Inductor compiles the rest."""
    rewrite(graph, call_as_function)
    rewrite(graph, cleanup.compute_size_from_inputs)
    rewrite(graph, cleanup.relax_as_strided)
    layouts.remember_eager_layouts(graph)
    if channels_last:
        layouts.make_results_channels_last(graph)
    rewrite(graph, recognise_attention, lower_fused_attention)
    rewrite(graph, *MATMULS, convolutions.lower_convolution, norms.lower_group_norm)
    rewrite(graph, norms.lower_channel_norm)
    rewrite(graph, routing.lower_router, partial(rotary.lower_rope, beside_inductor=beside_inductor))
    _sweep(graph)
    layouts.keep_observed_layouts(graph)
    rewrite(graph, cleanup.relax_view, cleanup.keep_constant_on_device)
    rewrite(graph, partial(cleanup.share_repeated, seen={}))
    # Inductor's own patterns expect the graph as PyTorch traced it.
    if any(map(is_kernel, graph.nodes)):
        rewrite(graph, cleanup.drop_identity, cleanup.rejoin_slices, partial(cleanup.share_repeated, seen={}))
        rewrite(graph, *IDIOMS, convolutions.fuse_upsampling, fusion.fuse_bias)
        rewrite(graph, fold_batch_norm, freezing.merge_gate, fusion.fuse_gate)
        rewrite(
            graph,
            partial(fusion.fuse_activation, beside_inductor=beside_inductor),
            fusion.fuse_square,
            gating.fuse_scale,
            fusion.fuse_image_bias,
            fusion.fuse_residual,
        )
        rewrite(graph, fusion.compose_layers, rotary.rotate_parts)
    rewrite(
        graph,
        partial(norms.lower_row_norm, beside_inductor=beside_inductor),
        rotary.fuse_head_norm,
        quantizing.fuse_into_norm,
        quantizing.fuse_into_linear,
    )
    rewrite(graph, freezing.fold_constant_residual)
    rewrite(graph, freezing.merge_siblings)
    rewrite(graph, freezing.prepare_weights)
    rewrite(graph, norms.fuse_norm_into_linear, routing.fuse_router, fusion.fuse_mlp)


def lower_remaining_layers(graph: Any) -> None:
    """Also lowers the operations that `lower` leaves for Inductor to fuse."""
    rewrite(graph, partial(fusion.fuse_activation, beside_inductor=False), fusion.fuse_square)
    rewrite(graph, partial(norms.lower_row_norm, beside_inductor=False))


def lower_without_inductor(graph: Any) -> None:
    lower_remaining_layers(graph)
    rewrite(graph, concatenation.write_in_place)
    join_in_place(graph)


def join_in_place(graph: Any) -> None:
    """It hides kernels from the other patterns, and so comes last."""
    rewrite(graph, joining.join_in_place)


def quantize_long_attention(graph: Any) -> None:
    """With fewer keys, quantising q and k takes as long as it saves."""
    for node in graph.find_nodes(op="call_function", target=attention):
        *_, keys, width = map(hint, shape_of(node.kwargs["k"]))
        if node.kwargs["mask"] is None and keys >= _LEAST_FP8_KEYS and width == _FP8_HEAD:
            node.update_kwarg("quantize_input", "fp8_e4m3")
