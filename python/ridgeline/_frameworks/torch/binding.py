"""Shows PyTorch to the extension, which is all that a call on plain tensors needs."""

import torch
from torch.autograd import forward_ad

from ridgeline import _native
from ridgeline._frameworks import profiling
from ridgeline._ops.schema import ALL_DTYPES

if torch.__version__ < "2.10":
    raise ImportError(f"ridgeline needs PyTorch 2.10 or later, but found {torch.__version__}")

profiling.torch_profiler = torch.autograd.profiler
_native.bind_torch(
    (torch.Tensor, torch.nn.Parameter),
    tuple(getattr(torch, name) for name in ALL_DTYPES),
    tuple(getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None) for kind in ("cpu", "cuda")),
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._is_tracing,
    ),
    torch._C._is_any_autocast_enabled,
    torch.is_grad_enabled,
    torch._C._increment_version,
    forward_ad,
)
