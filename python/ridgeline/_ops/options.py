"""Thread-local defaults for the options that every call carries."""

import operator
import threading
from typing import Any, TypeAlias

OptionValues: TypeAlias = tuple[bool, bool, int, int, str]

# In the order of the C++ struct. `kernel` forces a kernel by name, for tests.
OPTION_TYPES = {
    "batch_invariant": bool,
    "allow_tf32": bool,
    "num_sms": int,
    "num_threads": int,
    "kernel": str,
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.values: OptionValues = (False, False, 0, 0, "")
        self.outer: tuple[OptionValues, ...] = ()


state = _ThreadState()


def _flag(name: str, value: Any) -> bool | None:
    if value is None:
        return None
    if value not in (False, True):
        raise TypeError(f"options: {name} is {value!r}, but must be True or False")
    return bool(value)


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"options: {name} is {value!r}, but must be an integer")
    if not 0 <= value < 2**31:
        raise ValueError(f"options: {name} is {value}, but must be positive, or 0 for all")
    return operator.index(value)


class options:  # noqa: N801 - used like a function, as torch.no_grad is.
    """Sets defaults for this thread's calls inside a `with` block. What is left out keeps its value.

    Args:
        batch_invariant: a row's bits do not depend on the other rows. Off by default: it forbids split-K.
        allow_tf32: a GPU may round fp32 operands to TF32 and use its tensor cores. Off by default.
        num_sms: the most SMs that a kernel may occupy; 0 for all.
        num_threads: the most CPU threads to use; 0 for one for each CPU that the process may run on.
    """

    def __init__(
        self,
        *,
        batch_invariant: bool | None = None,
        allow_tf32: bool | None = None,
        num_sms: int | None = None,
        num_threads: int | None = None,
    ) -> None:
        self._changes: tuple[Any, ...] = (
            _flag("batch_invariant", batch_invariant),
            _flag("allow_tf32", allow_tf32),
            _count("num_sms", num_sms),
            _count("num_threads", num_threads),
            None,
        )

    def __enter__(self) -> None:
        # The old values go on the thread's own stack, so one object can be entered twice, or by two threads.
        state.outer = (*state.outer, state.values)
        merged: Any = [
            old if new is None else new for old, new in zip(state.values, self._changes, strict=True)
        ]
        state.values = tuple(merged)

    def __exit__(self, *exception: object) -> None:
        state.values = state.outer[-1]
        state.outer = state.outer[:-1]


def forced_kernel(name: str) -> options:
    """For tests: run the kernel of this name, as `_native.kernels` lists it."""
    scope = options()
    scope._changes = (None, None, None, None, name)
    return scope
