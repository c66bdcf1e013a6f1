"""Makes a graph safe to rewrite. Dynamo's graph writes in place, and some of its operations look at strides.

Afterwards, operations with effects divide it into regions, within which work may move. Arrays whose layout
someone could notice are put back into it, so that every other array's is free.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from ridgeline._backend.nodes import Node, insert, is_tensor, name_of, tensors_of, value_of

_WRITERS = {
    "setitem",
    "delitem",
    "iand",
    "ior",
    "ixor",
    "ipow",
    "imod",
    "ifloordiv",
    "imatmul",
    "ilshift",
    "irshift",
}
_NOT_WRITERS = {"and_", "or_", "not_", "is_"}
_STRIDE_READERS = {
    "as_strided",
    "as_strided_scatter",
    "as_strided_copy",
    "stride",
    "is_contiguous",
    "storage_offset",
    "data_ptr",
    "view_as_complex",
    "view_as_real",
    "dim_order",
}
_OUT_OF_PLACE = {
    "add_": operator.add,
    "sub_": operator.sub,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "relu_": torch.relu,
}
_TAKE_INPLACE = {"relu": 1, "silu": 1, "dropout": 3}  # And its position.


@dataclass(frozen=True)
class Effects:
    written: frozenset[int]  # Storages.
    fixed: frozenset[int]  # Those, and the others whose layout or identity matters.
    inputs: frozenset[int]


def storages_of(node: Node) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_of(node)}


def in_order(array: Any, order: tuple[int, ...], copies: bool) -> Any:
    """Dense, with its axes in that order in memory."""
    if not copies and array.permute(order).is_contiguous():
        return array
    return torch.empty_permuted(array.shape, order, dtype=array.dtype, device=array.device).copy_(array)


def _is_call(node: Node) -> bool:
    return bool(node.op.startswith("call"))


def _schema_of(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def _writes_first_argument(node: Node) -> bool:
    name = name_of(node) or ""
    if node.kwargs.get("inplace") or name in _WRITERS or (name.endswith("_") and name not in _NOT_WRITERS):
        return True
    code = getattr(node.target, "__code__", None)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(parameters, node.args, strict=False)).get("inplace"))


def _written_by(node: Node) -> list[Node]:
    """What an unknown function is given may all be written."""
    name = name_of(node)
    if name is None:
        schema = _schema_of(node)
        return (
            []
            if not _is_call(node) or (schema is not None and not schema.is_mutable)
            else node.all_input_nodes
        )
    if name.startswith("_") or node.kwargs.get("out") is not None or _updates_its_arguments(node):
        return list(node.all_input_nodes)
    written: list[Node] = []
    if _writes_first_argument(node):
        torch.fx.node.map_arg(node.args[0] if node.args else node.kwargs, written.append)
    return written


def _updates_its_arguments(node: Node) -> bool:
    """Running statistics, and the rows of an embedding that has a `max_norm`."""
    name = name_of(node) or ""
    position, keyword = (3, "max_norm") if name.startswith("embedding") else (5, "training")
    if name == "instance_norm":
        return any(is_tensor(argument) for argument in (*node.args[1:3], node.kwargs.get("running_mean")))
    if name not in ("batch_norm", "embedding"):
        return "batch_norm" in name or name == "embedding_bag"
    return bool(node.args[position] if len(node.args) > position else node.kwargs.get(keyword))


def _reads_strides(node: Node) -> bool:
    name = name_of(node)
    if name is None:
        schema = _schema_of(node)
        return node.op == "output" or (
            _is_call(node) and not (schema and schema.name.startswith("ridgeline::"))
        )
    return name in _STRIDE_READERS or (
        name == "view" and value_of(node).dtype != value_of(node.args[0]).dtype
    )


def _make_out_of_place(node: Node) -> bool:
    name = name_of(node) or ""
    target = value_of(node.args[0])
    if name in _TAKE_INPLACE and node.op == "call_function":
        node.args = node.args[: _TAKE_INPLACE[name]]
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        return True
    keeps_type = all(not is_tensor(other) or value_of(other).dtype == target.dtype for other in node.args[1:])
    if name not in _OUT_OF_PLACE or node.kwargs or not keeps_type or not target.is_floating_point():
        return False
    node.op, node.target = "call_function", _OUT_OF_PLACE[name]
    return True


def _remove_private_writes(graph: Any, inputs: set[int]) -> None:
    """An operation need not write in place if nothing else looks at that memory afterwards."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if name_of(node) and node.args and is_tensor(node.args[0]) and _writes_first_argument(node):
            target = node.args[0]
            (storage,) = storages_of(target)
            later = {user for alias in aliases[storage] if alias is not target for user in alias.users}
            seen_later = any(position[user] > position[node] for user in later)
            if storage not in inputs and not seen_later and _make_out_of_place(node):
                for user in list(target.users):
                    if position[user] > position[node]:
                        user.replace_input_with(target, node)
                aliases[storage] = []
                node.meta["starts_storage"] = True
        for storage in storages_of(node):
            aliases[storage].append(node)


def _axis_order(tensor: Any) -> tuple[int, ...]:
    strides = [stride if type(stride) is int else stride.node.hint or 0 for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def _restore_layouts(graph: Any, effects: Effects) -> None:
    """Where each fixed storage begins, so that all its views come out as they were."""
    beginnings: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if is_tensor(node) and (storage := min(storages_of(node))) in effects.fixed - effects.inputs:
            if storage not in beginnings or (
                node.meta.get("starts_storage") and storage not in effects.written
            ):
                beginnings[storage] = [node]
            elif node.meta.get("starts_storage"):
                beginnings[storage].append(node)
    for storage, nodes in beginnings.items():
        for node in nodes:
            if name_of(node) is None or not any(map(tensors_of, node.all_input_nodes)):
                continue
            # In another layout, a call that used to copy might return what it was given.
            copies = storage in effects.written
            restored = insert(node.next, in_order, node, _axis_order(value_of(node)), copies, like=node)
            restored.meta["region"] = node.meta["region"]
            node.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)


def contain_effects(graph: Any) -> Effects:
    # Slicing a ModuleList leaves one, which would divide the graph for nothing.
    for node in graph.find_nodes(op="call_function", target=torch._C._log_api_usage_once):
        graph.erase_node(node)
    inputs = {
        storage
        for node in graph.nodes
        if node.op in ("placeholder", "get_attr")
        for storage in storages_of(node)
    }
    _remove_private_writes(graph, inputs)
    written: set[int] = set()
    fixed: set[int] = set()
    region = 0
    for node in graph.nodes:
        targets = {storage for target in _written_by(node) for storage in storages_of(target)}
        written |= targets
        if _reads_strides(node):
            fixed |= {storage for source in node.all_input_nodes for storage in storages_of(source)}
        unknown = name_of(node) is None and _schema_of(node) is None
        node.meta["has_effects"] = _is_call(node) and (bool(targets) or unknown or value_of(node) is None)
        region += node.meta["has_effects"]
        node.meta["region"] = region
    effects = Effects(frozenset(written), frozenset(written | fixed), frozenset(inputs))
    _restore_layouts(graph, effects)
    return effects
