"""Decides which of a graph's nodes run on the WebGPU device, and adds the copies between it and the host.

Every layer goes to the device. Any other operator follows its operands there if it can, so that
activations come back only where the host needs them.
"""

import time
from collections.abc import Callable, Collection
from typing import Any

import torch

from ridgeline import _native
from ridgeline._compile import kernels
from ridgeline._compile.nodes import Node, calls, operator_of, tensors_of
from ridgeline._compile.report import ReportBuilder
from ridgeline._compile.selection import why_left
from ridgeline._compile.webgpu import operators, transfers
from ridgeline._ops.devices import find_device

_NO_KERNEL = "ridgeline has no WebGPU kernel for it, so it runs on the CPU"


def check_device() -> None:
    if reason := find_device("webgpu").unusable_because:
        raise RuntimeError(f"ridgeline: {reason}")


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """FX needs a function with a name."""

    def run(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    run.__name__ = run.__qualname__ = name
    return run


def _name_of(node: Node) -> str:
    return str(getattr(operator_of(node), "__name__", node.name))


class _Placement:
    """Copies the graph, node by node, into one whose values are tensors or device arrays."""

    def __init__(self, graph: Any, weights: Collection[Node], frozen: bool) -> None:
        self.graph = torch.fx.Graph()
        self._weights, self._frozen = weights, frozen
        self._prepares_filters = find_device("webgpu").path == "plain"
        self._on_host: dict[Node, Node] = {}
        self._on_device: dict[Node, Node] = {}
        self._computed_on_device: set[Node] = set()
        for node in graph.nodes:
            function = operators.device_function(node)
            follows = any(each in self._computed_on_device for each in node.all_input_nodes)
            if function is not None and (operators.is_layer(node) or follows):
                self._add_on_device(node, function)
                self._computed_on_device.add(node)
            else:
                self._on_host[node] = self.graph.node_copy(node, self._host_value)
                self._on_host[node].meta["reason"] = why_left(node) or (_NO_KERNEL if follows else "")
        # A weight's views were copied for the host before it was known that only the device reads them.
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and operators.is_view(node):
                self.graph.erase_node(node)

    def _add_on_device(self, node: Node, function: Callable[..., Any]) -> None:
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), self._device_value)
        # Prepared filters take more memory, and Winograd gains much less where there are subgroup matrices.
        if self._prepares_filters and calls(node, kernels.conv2d) and node.kwargs["weight"] in self._weights:
            filters = self._call(transfers.resident_winograd_filters, self._on_host[node.kwargs["weight"]])
            keywords = {**keywords, "constant": True, "transformed": filters}
        placed = self.graph.call_function(_named(function, _name_of(node)), tuple(arguments), dict(keywords))
        placed.meta["on_device"] = not operators.is_view(node)
        self._on_device[node] = placed

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        return self.graph.call_function(function, arguments)

    def _host_value(self, node: Node) -> Node:
        if node not in self._on_host:
            self._on_host[node] = self._call(transfers.download, self._on_device[node])
        return self._on_host[node]

    def _device_value(self, node: Node) -> Node:
        if not tensors_of(node):
            return self._host_value(node)
        # A weight's views are taken on the device, so that the weight itself can stay there.
        chain = [node]
        while (
            chain[-1] not in self._on_device
            and operators.is_view(chain[-1])
            and operators.device_function(chain[-1])
        ):
            chain.append(chain[-1].args[0])
        if (root := chain.pop()) not in self._weights:
            root, chain = node, []
        if root not in self._on_device:
            self._on_device[root] = (
                self._call(transfers.resident_weight, self._on_host[root], self._frozen)
                if root in self._weights
                else self._call(transfers.upload, self._on_host[root])
            )
        for view in reversed(chain):
            if (function := operators.device_function(view)) is not None:
                self._add_on_device(view, function)
        return self._on_device[node]


class _Timer(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, report: ReportBuilder) -> None:
        super().__init__(module)
        self._report = report

    def run_node(self, node: Node) -> Any:
        start = time.perf_counter()
        result = super().run_node(node)
        _native.device_synchronize()
        copies = node.target in (transfers.upload, transfers.download)
        on_host = "reason" in node.meta and node.op == "call_function" and not operators.is_view(node)
        if copies or on_host or node.meta.get("on_device"):
            microseconds = 1e6 * (time.perf_counter() - start)
            self._report.add_call(_name_of(node), not on_host, microseconds, node.meta.get("reason", ""))
        return result


class PlacedGraph:
    def __init__(self, module: Any, weights: Collection[Node], frozen: bool) -> None:
        """`weights` are the inputs that stay on the device between calls."""
        self._module = torch.fx.GraphModule(module, _Placement(module.graph, weights, frozen).graph)
        self.run = self._module.forward

    def run_timed(self, inputs: list[Any], report: ReportBuilder) -> Any:
        report.add_graph("", "")
        return _Timer(self._module, report).run(*inputs)
