"""Computes what a graph derives from frozen weights: once for all graphs, and again when a weight changes."""

import operator
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ridgeline._compile.freezing import is_constant
from ridgeline._compile.kernels import is_kernel
from ridgeline._compile.nodes import Node, calls, discard, tensors_of
from ridgeline._compile.views import base_of


@dataclass(frozen=True)
class _Weight:
    # The index among the derivation's own weights, so that its steps compare equal in every graph.
    position: int


@dataclass(frozen=True)
class _Step:
    function: Any
    arguments: Any
    keywords: Any


class _Derivation(NamedTuple):
    last_step: _Step
    inputs: list[int]  # The indices of the graph's inputs that are the derivation's weights.
    strides: list[tuple[int, ...]]  # The strides that each result had when the graph was traced.


class _Entry:
    """The tensors that one derivation computed from one set of weights."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.stamp: list[Any] = []
        # These weak references keep any other storage from reusing an address that the stamp holds.
        self.storages: list[Any] = []


_entries: weakref.WeakValueDictionary[Any, _Entry] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_resets = 0


def forget_all() -> None:
    """Makes each graph derive its weights again in its next call."""
    global _resets
    _resets += 1


def stamp_of(weights: Sequence[Any]) -> list[Any]:
    """Returns a fingerprint that changes whenever PyTorch can see that a weight has changed.

    A tensor made in inference mode has no version counter, so writes to it are not seen.
    """
    address = torch._C._storage_address
    return [
        _resets,
        *[(0 if each.is_inference() else each._version, address(each), each.data_ptr()) for each in weights],
    ]


def _run(step: Any, weights: Sequence[Any]) -> Any:
    if isinstance(step, _Weight):
        return weights[step.position].detach()
    if not isinstance(step, _Step):
        return step
    arguments, keywords = torch.fx.node.map_aggregate(
        (step.arguments, step.keywords), lambda each: _run(each, weights)
    )
    return step.function(*arguments, **keywords)


def _refresh(entry: _Entry, derivation: _Derivation, weights: Sequence[Any]) -> None:
    if entry.stamp == (stamp := stamp_of(weights)):
        return
    entry.tensors, entry.stamp = [], []
    with torch.no_grad():
        result = _run(derivation.last_step, weights)
        entry.tensors = [
            tensor
            if tensor.stride() == strides
            else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
            for tensor, strides in zip(
                [result] if torch.is_tensor(result) else result, derivation.strides, strict=True
            )
        ]
    entry.stamp, entry.storages = stamp, [StorageWeakRef(weight.untyped_storage()) for weight in weights]


@dataclass
class _Model:
    """The entries of one set of weights. Dynamo runs one graph for all modules that are alike."""

    entries: list[_Entry]
    finalisers: list[Any]
    stamp: list[Any] | None = None


class DerivedWeights:
    """Takes the derivations out of a graph, which then has their results as further inputs."""

    def __init__(self, graph: Any) -> None:
        inputs = list(graph.find_nodes(op="placeholder"))
        self._derivations: list[_Derivation] = []
        self._models: dict[tuple[int, ...], _Model] = {}
        operands = (source for node in graph.nodes if is_kernel(node) for source in node.all_input_nodes)
        derived = [node for node in operands if is_constant(node) and base_of(node).op != "placeholder"]
        roots = dict.fromkeys(node.args[0] if calls(node, operator.getitem) else node for node in derived)
        positions = {node: index for index, node in enumerate(inputs)}
        for root in roots:
            weights: list[Node] = []
            last_step = _steps_to(root, weights)
            strides = [tuple(tensor.stride()) for tensor in tensors_of(root)]
            self._derivations.append(
                _Derivation(last_step, [positions[weight] for weight in weights], strides)
            )
        for root in roots:
            parts = []
            for tensor in tensors_of(root):
                with graph.inserting_after(inputs[-1]):
                    inputs.append(graph.placeholder(f"derived_weight_{len(inputs)}"))
                inputs[-1].meta["val"] = tensor.new_empty_strided(tensor.shape, tensor.stride())
                parts.append(inputs[-1])
            for node in [root] if torch.is_tensor(root.meta["val"]) else list(root.users):
                part = parts[0 if node is root else node.args[1]]
                node.replace_all_uses_with(part, is_kernel)
        for root in roots:
            discard(root)
        self._inputs = sorted({index for derivation in self._derivations for index in derivation.inputs})

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        weights = [inputs[index] for index in self._inputs]
        key = tuple(map(id, weights))
        with _lock:
            model = self._models.get(key) or self._add_model(key, inputs)
            if model.stamp != (stamp := stamp_of(weights)):
                for entry, derivation in zip(model.entries, self._derivations, strict=True):
                    _refresh(entry, derivation, [inputs[index] for index in derivation.inputs])
                # The next call may be on another stream.
                for device in {weight.device for weight in weights if weight.is_cuda}:
                    if not torch.cuda.is_current_stream_capturing():
                        torch.cuda.current_stream(device).synchronize()
                model.stamp = stamp
            return [tensor for entry in model.entries for tensor in entry.tensors]

    def _add_model(self, key: tuple[int, ...], inputs: Sequence[Any]) -> _Model:
        entries = [
            _entries.setdefault(
                (each.last_step, *each.strides, *(id(inputs[index]) for index in each.inputs)), _Entry()
            )
            for each in self._derivations
        ]
        finalisers = [
            weakref.finalize(inputs[index], _forget, weakref.ref(self), key) for index in self._inputs
        ]
        self._models[key] = _Model(entries, finalisers)
        return self._models[key]


def _forget(owner: "weakref.ref[DerivedWeights]", key: tuple[int, ...]) -> None:
    """Drops a model's entries once one of its weights has been freed."""
    if (derived := owner()) is not None and (model := derived._models.pop(key, None)) is not None:
        for finaliser in model.finalisers:
            finaliser.detach()


def _steps_to(node: Node, weights: list[Node]) -> Any:
    if node.op != "placeholder":
        return _Step(
            node.target,
            *torch.fx.node.map_arg((node.args, node.kwargs), lambda each: _steps_to(each, weights)),
        )
    if node not in weights:
        weights.append(node)
    return _Weight(weights.index(node))
