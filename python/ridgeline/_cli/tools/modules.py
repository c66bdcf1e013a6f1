"""Records the operations of a PyTorch module, if possible without computing them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ridgeline._cli.tools.operations import operations_of
from ridgeline._cli.tools.work import Operation, Tensor

_COPIES = ("aten::clone", "aten::_to_copy")
_FREE = (
    "aten::empty",
    "aten::new_empty",
    "aten::_unsafe_view",
    "aten::scalar_tensor",
    "aten::promote_types",
    "aten::result_type",
    "aten::lift_fresh",
    "aten::_local_scalar_dense",
    "prim::",
)


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Tensor(
            tuple(value.shape), value.stride(), str(value.dtype).removeprefix("torch."), value.itemsize
        )
    return [_described(part) for part in value] if isinstance(value, list | tuple) else value


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self._fake_mode = fake_mode
        self.operations: list[Operation] = []

    def _faked(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, fake_tensor.FakeTensor) else self._fake_mode.from_tensor(tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._fake_mode is not None and function._schema.is_mutable:
            # Otherwise fake mode would treat a small buffer as a constant, and really write to it.
            args = tree_map_only(torch.Tensor, self._faked, args)
        result = function(*args, **(kwargs or {}))
        name = function._schema.name
        if name in _COPIES:
            name, args = "aten::copy_", (result, args[0])
        if not function.is_view and not name.startswith(_FREE):
            self.operations += operations_of(
                name, _described(args), _described(result if isinstance(result, tuple | list) else [result])
            )
        return result


class _WholeAttention(TorchFunctionMode):  # type: ignore[misc]
    """Records attention as one operation, as a GPU runs it, however this device decomposes it.

    The mode also keeps PyTorch's transformer layers off their fast path, which hides their operators.
    """

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._operations = recorder.operations

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, kwargs = len(self._operations), kwargs or {}
        result = function(*args, **kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            arguments = [*args, *map(kwargs.get, names[len(args) :])]
            self._operations[before:] = operations_of(
                "aten::scaled_dot_product_attention", _described(arguments)
            )
        return result


def _run(call: Callable[[], Any], fake_mode: Any = None) -> list[Operation]:
    with torch.no_grad(), _Recorder(fake_mode) as recorder, _WholeAttention(recorder):
        call()
    return list(recorder.operations)


def record(module: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[Operation]:
    if not callable(module):
        raise TypeError(
            f"workload is of type {type(module).__name__}, but must be a name, a path or a module"
        )
    call = partial(module, *inputs, **keywords)
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
            return _run(call, fake_mode)
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
        return _run(call)
