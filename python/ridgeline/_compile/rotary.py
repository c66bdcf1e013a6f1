"""Patterns that recognise rotary position embedding, and the norm of each head before it."""

import operator
from typing import Any, NamedTuple

import torch

from ridgeline._compile import kernels
from ridgeline._compile.idioms import only_argument
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    derive,
    dtype_of,
    insert,
    is_last_axis,
    is_static,
    is_tensor,
    is_used_only_by,
    only_user,
    operands,
    replace,
    same_sizes,
    shape_of,
    size_arguments,
    value_of,
)
from ridgeline._compile.norms import plain_rms_norm
from ridgeline._compile.selection import is_fusible, is_fusible_work, takes
from ridgeline._compile.views import (
    before_reshapes,
    before_upcast,
    behind_views,
    is_cast,
    is_reshape,
    permutation,
    readers_of,
)

_WIDEST_TOKEN = 8192  # One thread block holds the values that a norm spans.


class _Columns(NamedTuple):
    """A slice of an array's last axis."""

    whole: Node
    taken: range


def _one_of_each_pair(node: Node) -> _Columns | None:
    """Matches `x.unflatten(-1, (-1, 2))[..., i]`, or the same by `unbind`."""
    is_piece = calls(node, operator.getitem) and calls(node.args[0], aten.unbind)
    given = arguments(node.args[0], aten.unbind) if is_piece else arguments(node, aten.select)
    if not given or not is_last_axis(given["dim"], pairs := given["self"]) or not is_reshape(pairs):
        return None
    whole, index = pairs.args[0], node.args[1] if is_piece else given["index"]
    if index not in (0, 1) or not shape_of(whole) or not is_static(shape_of(whole)[-1:]):
        return None
    fits = same_sizes(shape_of(pairs), (*shape_of(whole)[:-1], shape_of(whole)[-1] // 2, 2))
    return _Columns(whole, range(index, int(shape_of(whole)[-1]), 2)) if fits else None


def _columns_of(node: Node) -> _Columns | None:
    if columns := _one_of_each_pair(node):
        return columns
    is_piece = calls(node, operator.getitem) and calls(node.args[0], aten.split, aten.split_with_sizes)
    given = arguments(node.args[0], node.args[0].target) if is_piece else arguments(node, aten.slice)
    if (
        not given
        or not is_last_axis(given["dim"], whole := given["self"])
        or not is_static(shape_of(whole)[-1:])
    ):
        return None
    if is_piece:
        sizes = [piece.shape[-1] for piece in node.args[0].meta["val"][: node.args[1] + 1]]
        bounds = (sum(sizes[:-1]), sum(sizes), 1)
    else:
        bounds = (given["start"], given["end"], given["step"])
    if not all(bound is None or type(bound) is int for bound in bounds):
        return None
    return _Columns(whole, range(int(shape_of(whole)[-1]))[slice(*bounds)])


def _source_of_pairs(first: Node, second: Node, interleaved: bool) -> Node | None:
    """Returns the array whose pairs have these as their first and second values."""
    low, high = _columns_of(first), _columns_of(second)
    if low is None or high is None or low.whole is not high.whole:
        return None
    every = range(int(shape_of(low.whole)[-1]))
    half = len(every) // 2
    wanted = (every[::2], every[1::2]) if interleaved else (every[:half], every[half:])
    return low.whole if (low.taken, high.taken) == wanted and len(every) == 2 * half else None


def _written_to_every_other(node: Node, start: int) -> tuple[Node, Node] | None:
    """Matches `array[..., start::2] = values`, and returns the array before that, and the values."""
    given = arguments(node, aten.slice_scatter)
    if (
        not given
        or not is_last_axis(given["dim"], node)
        or (given["start"] or 0, given["step"]) != (start, 2)
    ):
        return None
    copy = arguments(given["src"], aten.copy)
    values = copy.get("src")
    fits = is_tensor(values) and same_sizes(
        shape_of(node), (*shape_of(values)[:-1], 2 * shape_of(values)[-1])
    )
    return (given["self"], values) if fits and same_sizes(shape_of(given["src"]), shape_of(values)) else None


def _joined_pairs(node: Node) -> tuple[Node, Node, bool] | None:
    """Matches `cat` of two halves, a flattened `stack`, or writes to the even and the odd columns.

    Returns the two, and whether they are interleaved.
    """
    if not is_tensor(node):
        return None
    if (odd := _written_to_every_other(node, 1)) and (even := _written_to_every_other(odd[0], 0)):
        return even[1], odd[1], True
    joined = node if calls(node, aten.cat) else before_reshapes(node)
    given = arguments(joined, aten.cat, aten.stack)
    if not given or len(given["tensors"]) != 2 or not is_last_axis(given["dim"], joined):
        return None
    first, second = given["tensors"]
    interleaved = calls(joined, aten.stack)
    fits = same_sizes(shape_of(node), (*shape_of(first)[:-1], 2 * shape_of(first)[-1]))
    return (first, second, interleaved) if fits and (interleaved or joined is node) else None


def _with_full_tables(node: Node) -> dict[str, Any] | None:
    """x * cos + join(-second, first) * sin"""
    for direct, crossed in operands(node, aten.add):
        for swapped, sin in operands(crossed, aten.mul):
            if (joined := _joined_pairs(swapped)) is None:
                continue
            x = _source_of_pairs(joined[1], only_argument(joined[0], aten.neg), joined[2])
            for own, cos in operands(direct, aten.mul):
                if own is x:
                    return {"x": x, "cos": cos, "sin": sin, "interleaved": joined[2], "full_tables": True}
    return None


def _with_half_tables(node: Node) -> dict[str, Any] | None:
    """join(first * cos - second * sin, second * cos + first * sin)"""
    if (
        (joined := _joined_pairs(node)) is None
        or not (difference := arguments(joined[0], aten.sub.Tensor))
        or difference["alpha"] != 1
    ):
        return None
    terms = [{*pair} for term, _ in operands(joined[1], aten.add) for pair in operands(term, aten.mul)[:1]]
    for first, cos in operands(difference["self"], aten.mul):
        for second, sin in operands(difference["other"], aten.mul):
            if (
                {second, cos} in terms
                and {first, sin} in terms
                and (x := _source_of_pairs(first, second, joined[2]))
            ):
                return {"x": x, "cos": cos, "sin": sin, "interleaved": joined[2], "full_tables": False}
    return None


def _cos_and_sin(turns: Any) -> Any:
    return torch.view_as_real(turns.resolve_conj()).movedim(-1, 0).contiguous()


def _with_complex_numbers(node: Node) -> dict[str, Any] | None:
    """view_as_real(view_as_complex(pairs) * turns), flattened"""
    if not is_reshape(node) or not is_tensor(node):
        return None
    for numbers, turns in operands(only_argument(node.args[0], aten.view_as_real), aten.mul):
        pairs = only_argument(numbers, aten.view_as_complex)
        if not is_reshape(pairs) or not is_tensor(turns) or dtype_of(turns) != torch.complex64:
            continue
        x = pairs.args[0]
        if same_sizes(shape_of(pairs)[:-2], shape_of(x)[:-1]) and same_sizes(
            shape_of(pairs), shape_of(node.args[0])
        ):
            tables = derive(node, _cos_and_sin, turns)
            cos, sin = (derive(node, aten.select.int, tables, 0, index) for index in (0, 1))
            return {"x": x, "cos": cos, "sin": sin, "interleaved": True, "full_tables": False}
    return None


def _with_dense_rows(table: Any) -> Any:
    return table if table.stride(-1) == 1 else table.contiguous()


def _dense_table(table: Node, before: Node) -> Node:
    """The rotations of q and k each slice one table in the same way, and share the copy."""
    if value_of(table).stride(-1) == 1:
        return table
    twins = (
        [user for user in table.args[0].users if (user.target, user.args) == (table.target, table.args)]
        if calls(table, aten.slice)
        else [table]
    )
    copies = [
        user for twin in twins for user in twin.users if calls(user, _with_dense_rows) and user < before
    ]
    return copies[0] if copies else derive(before, _with_dense_rows, table)


def _with_rest_of_head(x: Node, result: Node) -> tuple[Node, Node]:
    """Where only the start of each head turns, returns the whole heads before and after."""
    user = only_user(result)
    given = arguments(user, aten.cat)
    if (
        given
        and len(given["tensors"]) == 2
        and given["tensors"][0] is result
        and is_last_axis(given["dim"], result)
    ):
        if same_sizes(shape_of(user), shape_of(result)):
            return x, user
        start, rest = _columns_of(x), _columns_of(given["tensors"][1])
        if (
            start
            and rest
            and start.whole is rest.whole
            and [*start.taken, *rest.taken] == [*range(int(shape_of(start.whole)[-1]))]
        ):
            return start.whole, user
    return x, result


def lower_rope(node: Node, beside_inductor: bool) -> None:
    if not calls(node, aten.add, aten.cat, aten.slice_scatter) and not is_reshape(node):
        return
    settings = _with_full_tables(node) or _with_half_tables(node) or _with_complex_numbers(node)
    if settings is None or not all(
        is_tensor(settings[name]) and shape_of(settings[name]) for name in ("cos", "sin")
    ):
        return
    x, result = settings["x"], node
    turned = shape_of(settings["cos"])[-1] * (1 if settings["full_tables"] else 2)
    if not same_sizes((turned, *shape_of(x)), (shape_of(x)[-1], *shape_of(node))) or not same_sizes(
        shape_of(settings["cos"]), shape_of(settings["sin"])
    ):
        return
    if (
        dtype_of(node) == torch.float32
        and is_cast(user := only_user(node))
        and dtype_of(user) == dtype_of(before_upcast(x))
    ):
        x, result = before_upcast(x), user
    settings["x"], result = _with_rest_of_head(x, result)
    if beside_inductor and (any(map(is_fusible_work, readers_of(result))) or result.meta["val"].is_cpu):
        return
    if dtype_of(result) == dtype_of(x) and takes(node, kernels.rope, settings, x, multiplies=False):
        for name in ("cos", "sin"):
            settings[name] = _dense_table(settings[name], result)
        replace(result, insert(result, kernels.rope, **settings, like=result))


def rotate_parts(node: Node) -> None:
    """Rotates the text's heads and the image's before they are concatenated, where each has its own norm."""
    given = arguments(joined := node.kwargs["x"], aten.cat) if calls(node, kernels.rope) else {}
    if (
        not given
        or not is_used_only_by(joined, node)
        or is_last_axis(given["dim"], joined)
        or not is_fusible(joined)
        or is_fusible_work(joined)
    ):
        return
    axis = given["dim"] % value_of(joined).ndim - value_of(joined).ndim
    if any(dtype_of(part) != dtype_of(joined) for part in given["tensors"]):
        return
    parts, start = [], 0
    for part in given["tensors"]:
        end = start + shape_of(part)[axis]
        settings = {**node.kwargs, "x": part}
        for name in ("cos", "sin"):
            table = settings[name]
            if value_of(table).ndim >= -axis and not same_sizes([shape_of(table)[axis]], [1]):
                settings[name] = derive(
                    node, aten.slice.Tensor, table, axis, *size_arguments(node, [start, end])
                )
        parts.append(insert(node, kernels.rope, **settings, like=part))
        start = end
    replace(node, insert(node, aten.cat.default, parts, axis, like=node))


def _keeps_last_axis(view: Node) -> bool:
    if not is_reshape(view) and (order := permutation(view)):
        return order[-1] == len(order) - 1
    return same_sizes(shape_of(view)[-1:], shape_of(view.args[0])[-1:])


def _is_norm_of_all_heads(chain: list[Node], rope: Node) -> bool:
    """Whether the views only split the norm's rows into heads, in a way that one kernel takes."""
    given = rope.kwargs
    split, tables = shape_of(given["x"])[-2:], (1, *shape_of(given["cos"]))
    if len(split) < 2 or not is_static((*split, *tables[-2:])) or not all(map(is_reshape, chain[1:])):
        return False
    heads, width = map(int, split)
    return (
        same_sizes(shape_of(chain[0])[-1:], [heads * width])
        and tables[-2] == 1
        and width in (32, 64, 128, 256)
        and heads * width <= _WIDEST_TOKEN
        and tables[-1] % 8 == 0
        and dtype_of(chain[0].kwargs["weight"]) == dtype_of(chain[0].kwargs["x"])
    )


def fuse_head_norm(node: Node) -> None:
    chain = behind_views(node.kwargs["x"], node) if calls(node, kernels.rope) else []
    if not chain or not (norm := plain_rms_norm(chain[0])):
        return
    if all(map(_keeps_last_axis, chain[1:])) or _is_norm_of_all_heads(chain, node):
        node.kwargs = {
            **node.kwargs,
            "norm": norm["weight"],
            "eps": norm["eps"],
            "weight_offset": norm["weight_offset"],
        }
        replace(chain[0], norm["x"])
