"""Whether PyTorch's compiler is tracing, found without importing PyTorch before its user has."""

import sys


def torch_is_imported() -> bool:
    return sys.modules.get("torch") is not None


# As `torch.compiler.assume_constant_result` does. Otherwise Dynamo walks through `sys.modules`, and fails if
# anything is imported meanwhile.
torch_is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _find_out() -> bool:
    if not torch_is_imported():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


# Looking it up takes a fiftieth of a call. It is not rebound later, which would make Dynamo compile again.
is_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", _find_out)
