"""Patterns by which the kernel before an FP8 layer writes that layer's input in FP8."""

from ridgeline._compile import kernels
from ridgeline._compile.nodes import (
    Node,
    arguments,
    aten,
    calls,
    insert,
    is_last_axis,
    is_static,
    is_used_only_by,
    replace,
    shape_of,
    value_of,
)


def fuse_into_norm(node: Node) -> None:
    """Lets a norm write FP8, and makes the layers that quantise one array share the result."""
    if not calls(node, kernels.quantize_rows):
        return
    x = node.kwargs["x"]
    for other in [user for user in x.users if user > node and calls(user, kernels.quantize_rows)]:
        replace(other, node)
    if len(x.users) == 1 and calls(x, kernels.layer_norm, kernels.rms_norm) and x.kwargs["eps"] is not None:
        settings = {name: value for name, value in x.kwargs.items() if name != "dtype"}
        replace(
            node,
            insert(node, kernels.quantized_norm, **settings, is_rms=calls(x, kernels.rms_norm), like=node),
        )


def _has_whole_blocks(array: Node) -> bool:
    return is_static(shape_of(array)[-1:]) and shape_of(array)[-1] % kernels.FP8_BLOCK[1] == 0


def fuse_into_linear(node: Node) -> None:
    """A tile sees only part of a row, so the layers that follow then take a scale for each block."""
    if not calls(node, kernels.quantize_rows) or not is_used_only_by(x := node.kwargs["x"], node):
        return
    joined = arguments(x, aten.cat)
    is_pair = joined and len(joined["tensors"]) == 2 and is_last_axis(joined["dim"], x)
    before, layer = joined["tensors"] if is_pair else (None, x)
    readers = {reader for part in node.users for reader in part.users}
    if (
        not calls(layer, kernels.scaled_linear)
        or len(layer.users) > 1
        or before is layer
        or any(layer.kwargs.get(name) is not None for name in ("residual", "scale", "into"))
        or not (_has_whole_blocks(layer) and _has_whole_blocks(x))
        or not all(calls(each, kernels.scaled_linear) and each.kwargs["x"] in node.users for each in readers)
    ):
        return
    settings = {
        name: value
        for name, value in layer.kwargs.items()
        if name not in ("dtype", "residual", "scale", "into")
    }
    columns = int(shape_of(x)[-1])
    codes = value_of(node)[0]
    scales = value_of(node)[1].new_empty((*codes.shape[:-1], columns // kernels.FP8_BLOCK[1]))
    for part in node.users:
        part.meta["val"] = (codes, scales)[part.args[1]]
    for reader in readers:
        reader.update_kwarg("x_block", kernels.FP8_BLOCK)
    replace(
        node,
        insert(
            node, kernels.quantizing_linear, **settings, columns=columns, prefix=before, like=(codes, scales)
        ),
    )
