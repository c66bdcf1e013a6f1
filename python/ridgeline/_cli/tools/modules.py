"""Records the operations of a PyTorch module, if possible without computing them."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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


_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default  # Its schema does not say that it is a view.


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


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
        self.routes_on_gpu = False
        self._own_memory: set[int] = set()
        self._overwritten: list[tuple[Any, Any]] = []

    def _faked(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, fake_tensor.FakeTensor) else self._fake_mode.from_tensor(tensor)

    def _save_what_is_written(self, function: Any, args: Any, kwargs: Any) -> None:
        names = [parameter.name for parameter in function._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        written = [given.get(each.name) for each in function._schema.arguments if each.is_write]
        for tensor in filter(_has_storage, tree_leaves(written)):
            if torch._C._storage_address(tensor) not in self._own_memory:
                self._own_memory.add(torch._C._storage_address(tensor))
                self._overwritten.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))

    def _note_new_memory(self, function: Any, result: Any) -> None:
        if not any(each.alias_info for each in function._schema.returns) and function is not _UNSAFE_VIEW:
            self._own_memory.update(map(torch._C._storage_address, filter(_has_storage, tree_leaves(result))))

    def undo_writes(self) -> None:
        """A real run must leave the user's buffers, caches and inputs as it found them."""
        for storage, saved in self._overwritten:
            storage[: saved.nbytes()].copy_(saved)

    def _without_idle_experts(self, x: Any, weights: Any, offsets: Any = None, *_: Any) -> tuple[Any, ...]:
        if offsets is None or x.ndim != 2 or weights.ndim != 3:
            return x, weights, offsets
        self.routes_on_gpu |= weights.is_cuda
        if self._fake_mode is None and not offsets.is_meta:
            weights = weights[: max(1, len(set(offsets.tolist()) - {0}))]
        return x, weights, offsets

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._fake_mode is not None and function._schema.is_mutable:
            # Otherwise fake mode would treat a small buffer as a constant, and really write to it.
            args = tree_map_only(torch.Tensor, self._faked, args)
        elif function._schema.is_mutable:
            self._save_what_is_written(function, args, kwargs or {})
        result = function(*args, **(kwargs or {}))
        if self._fake_mode is None:
            self._note_new_memory(function, result)
        name = function._schema.name
        if name == "aten::_grouped_mm":
            args = self._without_idle_experts(*args)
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


def _run(call: Callable[[], Any], fake_mode: Any = None) -> _Recorder:
    recorder = _Recorder(fake_mode)
    try:
        with torch.no_grad(), recorder, _WholeAttention(recorder):
            call()
    finally:
        recorder.undo_writes()
    return recorder


def record(module: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[Operation]:
    if not callable(module):
        raise TypeError(
            f"workload is of type {type(module).__name__}, but must be a name, a path or a module"
        )
    call = partial(module, *inputs, **keywords)
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
            recorded = _run(call, fake_mode)
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
        return _run(call).operations
    # Only values show which experts are idle. An input with a state, such as a cache, allows no second run.
    is_stateless = all(
        isinstance(given, torch.Tensor | int | float | str | None)
        for given in tree_leaves((inputs, keywords))
    )
    if recorded.routes_on_gpu and is_stateless:
        # Memory may run out, or a state that the function holds may now have fake tensors.
        with contextlib.suppress(RuntimeError):
            recorded = _run(call)
    return recorded.operations
