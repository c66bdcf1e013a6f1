"""The back end's entry point, and what it returns."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ridgeline import _compile_report
from ridgeline._backend import cleanup, concatenation, concurrency, freezing, fusion
from ridgeline._backend.effects import Effects, contain_effects, storages_of
from ridgeline._backend.idioms import IDIOMS, recognise_matmul
from ridgeline._backend.lowering import LOWERINGS
from ridgeline._backend.nodes import Node, is_tensor, name_of, rewrite, tensors_of, value_of
from ridgeline._backend.profiling import run_timed
from ridgeline._backend.replay import Replayer

_DEFAULTS = {"freeze": False, "cuda_graphs": True}


def compile_graph(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> "CompiledGraph":
    """`torch.compile` calls this for each graph. Modes are Inductor's, and ignored."""
    settings = {**_DEFAULTS, **(options or {})}
    for name, value in settings.items():
        if name not in _DEFAULTS:
            raise ValueError(f"ridgeline: there is no option {name!r}; choose from {', '.join(_DEFAULTS)}")
        if not isinstance(value, bool):
            raise TypeError(f"ridgeline: option {name} is {value!r}, but must be True or False")
    return CompiledGraph(module, [_is_weight(given) for given in example_inputs], **settings)


def _is_weight(given: Any) -> bool:
    """A parameter, a buffer, or a tensor that `torch._dynamo.mark_static_address` has marked."""
    return (
        isinstance(given, torch.nn.Parameter) or getattr(given, "_dynamo_static_input_type", None) is not None
    )


def _why_left_whole(graph: Any) -> str:
    for tensor in (tensor for node in graph.nodes for tensor in tensors_of(node)):
        if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
            return "the graph has sparse, nested, batched or subclassed tensors"
        if tensor.grad_fn is not None:
            return "the graph needs gradients; call the model under torch.no_grad() if it should not"
    return ""


def _why_not_replayed(graph: Any, effects: Effects, copied: Sequence[Node]) -> str:
    def is_number_in_tensor(node: Node) -> bool:
        return node.op == "placeholder" and all(name_of(user) == "item" for user in node.users)

    places = {
        tensor.device for node in graph.nodes if not is_number_in_tensor(node) for tensor in tensors_of(node)
    }
    if len(places) != 1 or places.pop().type != "cuda":
        return "its tensors are not all on one GPU"
    results = graph.output_node().all_input_nodes
    storages = [storage for node in results for storage in storages_of(node)]
    if len(set(storages)) < len(storages) or effects.inputs.intersection(storages):
        return "a result shares its memory with an input or another result"
    if any(storages_of(node) & effects.fixed for node in copied):
        return "an input is written, or its strides matter"
    if any(
        node.meta.get("has_effects") and name_of(node) is None and not _sets_mode(node)
        for node in graph.nodes
    ):
        return "it calls a function whose effects are unknown"
    return ""


def _sets_mode(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return name.endswith(("_autocast", "_inference_mode", "_set_grad_enabled"))


def _optimise(graph: Any, effects: Effects, freeze: bool) -> None:
    rewrite(
        graph,
        cleanup.relax_view,
        cleanup.fill_on_device,
        functools.partial(cleanup.drop_identity, effects=effects),
        functools.partial(cleanup.share_repeated, effects=effects, seen={}),
    )
    rewrite(graph, recognise_matmul)
    rewrite(graph, *IDIOMS)
    rewrite(graph, *LOWERINGS)
    if freeze:
        rewrite(graph, freezing.fold_batch_norm, freezing.merge_gate)
    rewrite(graph, fusion.fuse_gate)
    rewrite(graph, *fusion.EPILOGUES)
    rewrite(graph, fusion.fuse_mlp)
    if freeze:
        rewrite(graph, freezing.fold_constant_residual)
        rewrite(graph, freezing.merge_siblings)
        rewrite(graph, freezing.prepare_weights)
    rewrite(graph, concatenation.write_in_place)


class CompiledGraph:
    def __init__(self, module: Any, weights: Sequence[bool], freeze: bool, cuda_graphs: bool) -> None:
        self.module = module
        self._left_whole = self._not_replayed = _why_left_whole(module.graph)
        self._replayer: Replayer | None = None
        self._deriving: Any = None
        if self._left_whole:
            return
        self.module = torch.fx.GraphModule(module, _copy_of(module.graph))
        graph = self.module.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        effects = contain_effects(graph)
        for node, is_weight in zip(inputs, weights, strict=True):
            node.meta["frozen"] = freeze and is_weight and not storages_of(node) & effects.written
        self._frozen = [index for index, node in enumerate(inputs) if node.meta["frozen"]]
        self._constants: dict[tuple[int, ...], tuple[list[Any], Sequence[Any]]] = {}
        _optimise(graph, effects, freeze)

        on_gpu = [index for index, node in enumerate(inputs) if is_tensor(node) and value_of(node).is_cuda]
        copied = [index for index in on_gpu if not weights[index]]
        self._not_replayed = _why_not_replayed(graph, effects, [inputs[index] for index in copied])
        if not cuda_graphs or not on_gpu:
            self._not_replayed = "cuda_graphs is off" if on_gpu else "it has no input on a GPU"
        if not self._not_replayed:
            rewrite(graph, concurrency.run_siblings_together)
            numbers = [
                index for index in sorted(set(range(len(inputs))) - set(on_gpu)) if inputs[index].users
            ]
            self._replayer = Replayer(
                value_of(inputs[on_gpu[0]]).device, sorted(set(on_gpu) - set(copied)), copied, numbers
            )
        if self._frozen:
            self._deriving = freezing.extract_constants(self.module)
        self.module.recompile()

    def __call__(self, *inputs: Any) -> Any:
        arguments = inputs if self._deriving is None else (*inputs, *self._constants_for(inputs))
        if (report := _compile_report.in_progress()) is not None:
            refusal = self._replayer.refusal if self._replayer else self._not_replayed
            return run_timed(self.module, arguments, report, self._left_whole, refusal)
        return (
            self.module.forward(*arguments)
            if self._replayer is None
            else self._replayer(self.module.forward, arguments)
        )

    def _constants_for(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Dynamo runs one graph for all modules that are alike, so each set of weights has its own."""
        key = tuple([id(inputs[index]) for index in self._frozen])
        if key not in self._constants:
            with torch.no_grad():
                constants = self._deriving(
                    *(given.detach() if torch.is_tensor(given) else given for given in inputs)
                )
            self._constants[key] = (
                [weakref.finalize(inputs[index], self._forget, key) for index in self._frozen],
                constants,
            )
        return self._constants[key][1]

    def _forget(self, key: tuple[int, ...]) -> None:
        """Once one of the weights is gone."""
        for finaliser in self._constants.pop(key, ([], ()))[0]:
            finaliser.detach()
        if self._replayer is not None:
            self._replayer.forget()


def _copy_of(graph: Any) -> Any:
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
