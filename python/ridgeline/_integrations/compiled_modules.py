"""Makes calls of a module go through the compile back end."""

import functools
from typing import Any

import torch

from ridgeline._compile.compiler import compile_graph


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def compile_module(module: Any, **options: bool) -> None:
    settings = {"backend": compile_graph, "options": options}
    if type(module).forward.__module__.startswith("torch."):
        # Some releases of Dynamo start no graph in PyTorch's own modules, so this one starts a frame earlier.
        module._compiled_call_impl = functools.partial(torch.compile(_call, **settings), module._call_impl)
    else:
        module.compile(**settings)
