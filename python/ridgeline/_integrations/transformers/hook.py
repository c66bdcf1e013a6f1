"""Makes our attention and experts known to transformers, whichever of the two is imported first."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOME = "transformers.modeling_utils"  # Of the table of implementations.


def _register(home: ModuleType) -> None:
    # An older transformers has no such table, and must still import.
    if hasattr(home, "AttentionInterface") and importlib.util.find_spec("transformers.masking_utils"):
        from ridgeline._integrations.transformers.attention import register

        register(home)
        if hasattr(home.PreTrainedModel, "get_correct_experts_implementation"):
            from ridgeline._integrations.transformers import experts

            experts.register(home.PreTrainedModel)


class _Finder:
    """Finds that module as usual, and registers once it has run."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _HOME or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec

    _searching = False


class _Loader:
    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def exec_module(self, module: ModuleType) -> None:
        self._usual.exec_module(module)
        _register(module)


def install() -> None:
    if _HOME in sys.modules:
        _register(sys.modules[_HOME])
    else:
        sys.meta_path.insert(0, _Finder())
