"""One decoding step of a model, traced for one batch size: from each row's token to its logits."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._compile import kernels
from ridgeline._compile.nodes import Node, calls, discard, rewrite, shape_of
from ridgeline._compile.profiling import leftovers_of, run_timed
from ridgeline._compile.replay_policy import why_never_replayed
from ridgeline._compile.report import in_progress
from ridgeline._compile.tracing import traced_with_weights
from ridgeline._integrations.transformers.generation.cache import Batch, LayerShape
from ridgeline._integrations.transformers.generation.request import UnsupportedError
from ridgeline._integrations.transformers.generation.seams import Call
from ridgeline._integrations.transformers.generation.twin import Twin

_SHARED_BY_Q_AND_K = ("cos", "sin", "interleaved", "full_tables", "eps", "weight_offset")


@kernels.kernel
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: int,
    window: int,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Stands for `Batch.attend` in a trace, which so depends on neither the cache's size nor its address."""
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def _fuse_rotation(node: Node) -> None:
    """Moves the rotation of q and k, with their norms, into the launch that writes the cache."""
    if not calls(node, cached_attention):
        return
    q, k = ropes = node.kwargs["q"], node.kwargs["k"]
    if not all(calls(rope, kernels.rope) for rope in ropes) or any(
        q.kwargs.get(name) != k.kwargs.get(name) for name in _SHARED_BY_Q_AND_K
    ):
        return
    if any(size != 1 for size in shape_of(q.kwargs["cos"])[-3:-1]):
        return
    shared = {name: q.kwargs[name] for name in _SHARED_BY_Q_AND_K if name in q.kwargs}
    node.kwargs = {
        **node.kwargs,
        **shared,
        "q": q.kwargs["x"],
        "k": k.kwargs["x"],
        "q_norm": q.kwargs.get("norm"),
        "k_norm": k.kwargs.get("norm"),
    }
    for rope in ropes:
        discard(rope)


class Step:
    def __init__(self, twin: Twin, rows: int, device: Any) -> None:
        self.shapes: list[LayerShape] = []

        def forward(tokens: Tensor, positions: Tensor, past_length: Tensor, *weights: Tensor) -> Any:
            call = Call(kernels.OPERATORS[cached_attention], past_length)
            self.shapes = call.shapes
            return twin.logits(call, tokens, positions, *weights)

        with torch.inference_mode(False):
            inputs = [
                torch.zeros(shape, dtype=torch.long, device=device) for shape in ((rows, 1), (rows, 1), ())
            ]
        module, weights = traced_with_weights(forward, inputs, twin.weights)
        if not self.shapes:
            raise UnsupportedError("the model caches no keys and values")
        graph = module.graph
        self.vocabulary = int(shape_of(graph.output_node().all_input_nodes[0])[-1])
        self.not_replayed = why_never_replayed(graph, weights) if device.type == "cuda" else ""
        self._leftovers = leftovers_of(graph)
        rewrite(graph, _fuse_rotation)
        self._finish(module, weights)

    def _finish(self, module: Any, weights: dict[Node, Any]) -> None:
        """Orders the graph's inputs as the batch, the step's own three, and the weights that it reads."""
        graph = module.graph
        own = [node for node in graph.nodes if node.op == "placeholder" and node not in weights]
        with graph.inserting_before(next(iter(graph.nodes))):
            batch = graph.placeholder("batch")
        for node in graph.find_nodes(op="call_function", target=cached_attention):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method("attend", (batch,), node.kwargs))
            graph.erase_node(node)
        for node in reversed(own):
            batch.append(node)
        for node in [node for node in weights if not node.users]:
            graph.erase_node(node)
        self._weights = [weights[node] for node in graph.nodes if node in weights]
        module.recompile()
        self._run = module.forward

    def __call__(self, batch: Batch, tokens: Tensor, positions: Tensor, past_length: Tensor) -> Any:
        inputs = (batch, tokens, positions, past_length, *self._weights)
        if (report := in_progress()) is None:
            return self._run(*inputs)
        return run_timed(self._run, inputs, report, self._leftovers, False)
