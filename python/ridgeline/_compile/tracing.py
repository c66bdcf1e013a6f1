"""Traces a function of a model's weights without Dynamo or Inductor, and lowers it with no copy of them.

This takes seconds where `torch.compile` takes most of a minute. There are no guards: the caller must trace
again when the model changes.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ridgeline._compile import freezing, kernels, passes
from ridgeline._compile.nodes import Node, aten, calls, discard, replace, rewrite
from ridgeline._compile.views import base_of


class Weight(Protocol):
    """A tensor that the function reads, or a quantised weight that it takes for a plain one."""

    # Weights may be stacked if this is the same for them all.
    format: Any

    def example(self) -> Any:
        """Returns a tensor with the right shape, strides, dtype and device. It is called in a fake mode."""

    def value(self) -> Any: ...

    def stack(self, weights: Sequence[Any]) -> Any:
        """Returns the weights stacked by rows, and makes each of them a view of that."""


class PlainWeight:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.format = tensor.dtype

    def example(self) -> Any:
        tensor = self._tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def value(self) -> Any:
        return self._tensor.detach()

    def stack(self, weights: Sequence["PlainWeight"]) -> Any:
        tensors = [weight._tensor for weight in weights]
        first, rows = tensors[0], [len(tensor) for tensor in tensors]
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            places = [
                (each.untyped_storage().data_ptr(), each.storage_offset(), each.is_contiguous())
                for each in tensors
            ]
            if places == [
                (places[0][0], places[0][1] + sum(rows[:index]) * first[0].numel(), True)
                for index in range(len(rows))
            ]:
                return first.detach().as_strided((sum(rows), *first.shape[1:]), first.stride())
            stacked = torch.cat(tensors)
            for tensor, view in zip(tensors, stacked.split(rows), strict=True):
                tensor.data = view
            return stacked


def _traced(function: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[Weight]) -> Any:
    with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        examples = [*map(mode.from_tensor, inputs), *(weight.example() for weight in weights)]
        module = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*examples)
    if any(
        getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes
    ):
        raise NotImplementedError("it writes to its own parameters or buffers")
    return module


def _stack_in_place(graph: Any, weights: dict[Node, Weight]) -> dict[Node, Any]:
    """Turns each stack of weights into an input, and returns those inputs' values."""
    stacks = [
        node
        for node in graph.nodes
        if calls(node, aten.cat.default, freezing.stacked_biases)
        and (len(node.args) == 1 or not calls(node, aten.cat))
        and all(part in weights for part in node.args[-1])
    ]
    # A weight can be a view of only one stack.
    uses = Counter(part for parts in {tuple(stack.args[-1]) for stack in stacks} for part in parts)
    values: dict[Node, Any] = {}
    for stack in stacks:
        parts = [weights[part] for part in stack.args[-1]]
        if all(uses[part] == 1 for part in stack.args[-1]) and len({part.format for part in parts}) == 1:
            with graph.inserting_before(next(iter(graph.nodes)).next):
                held = graph.placeholder(f"stacked_weight_{len(values)}")
            held.meta["val"] = stack.meta["val"]
            values[held] = parts[0].stack(parts)
            replace(stack, held)
    return values


def _use_weights_as_they_are(node: Node) -> None:
    """Undoes `prepare`, which might copy. A weight that the graph computes is then no longer constant."""
    if not kernels.is_kernel(node) or not node.kwargs.get("constant"):
        return
    for name, argument in node.kwargs.items():
        if calls(argument, operator.getitem) and calls(argument.args[0], freezing.prepared_parts):
            weight = argument.args[0].args[0]
            node.update_kwarg(name, None if name == "transformed" else weight)
            if base_of(weight).op != "placeholder":
                node.update_kwarg("constant", False)
            discard(argument)


def traced_with_weights(
    function: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[Weight]
) -> tuple[Any, dict[Node, Any]]:
    """Traces `function(*inputs, *weights)`, and lowers it.

    Returns a module, and the value of each of its graph's inputs that is a weight. Weights that the patterns
    merge, such as those of Q, K and V, are moved side by side in memory.
    """
    module = _traced(function, inputs, weights)
    graph = module.graph
    held = dict(zip(list(graph.find_nodes(op="placeholder"))[len(inputs) :], weights, strict=True))
    for node, weight in held.items():
        node.meta["format"] = weight.format
    with torch.inference_mode(False), torch.no_grad():
        freezing.mark_frozen(graph, list(held))
        passes.lower(graph, beside_inductor=False)
    values = _stack_in_place(graph, held)
    rewrite(graph, _use_weights_as_they_are)
    return module, values | {node: weight.value() for node, weight in held.items()}
