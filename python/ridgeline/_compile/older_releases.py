"""Corrects what the oldest supported releases of PyTorch trace wrongly, to match newer releases."""

import sys
from typing import Any

import torch
from torch._higher_order_ops import effects

aten = torch.ops.aten


def _remove_idle_dropout(module: Any) -> None:
    """An inactive dropout returns its input itself.

    Some releases trace it as a copy, which loses later writes.
    """
    functions = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)
    for node in [
        node for node in module.graph.nodes if node.op == "call_function" and node.target in functions
    ]:
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        if given.get("training", given.get("train")) is False or given.get("p") == 0:
            node.replace_all_uses_with(given["input"])
            module.graph.erase_node(node)
    module.recompile()


def correct(module: Any) -> None:
    """This must run before AOTAutograd traces Dynamo's graph, and before Dynamo builds its guards."""
    _remove_idle_dropout(module)
    # Otherwise the trace drops the check by which `torch.linalg` raises on a singular matrix.
    if effects._get_effect(aten._linalg_check_errors.default) is None:
        effects._register_effectful_op(aten._linalg_check_errors.default, effects._EffectType.ORDERED)
    # With this shortcut, guards on Python 3.13 can miss that a module's attribute was set.
    if sys.version_info >= (3, 13):
        torch._dynamo.config.use_recursive_dict_tags_for_guards = False
