"""The signals by which SGLang's masked GEMM tells DeepEP's combine, on another stream, that rows are done."""

import torch

from ridgeline._ops.schema import Array
from ridgeline.compat._arguments import check_tensor
from ridgeline.compat.deep_gemm.utils.math import ceil_div

# SGLang allocates one signal for this many rows of a group's capacity, which is the smallest block that
# DeepEP takes.
BLOCK_M = 64
# DeepEP waits until a signal equals this.
THRESHOLD = 1


def signals_by_group(function: str, signal: Array, d: Array) -> Array:
    """Views the signals that DeepEP reads as `[groups, blocks of rows]`."""
    check_tensor(function, "signal", signal, (1,), (torch.int32,))
    check_tensor(function, "d", d, (3,))
    groups, blocks = d.shape[0], ceil_div(d.shape[1], BLOCK_M)
    if signal.device != d.device:
        raise ValueError(f"{function}: signal is on {signal.device}, but must be on {d.device} like d")
    if len(signal) < groups * blocks:
        raise ValueError(
            f"{function}: signal has {len(signal)} elements, but needs {groups * blocks}, "
            f"one for each {BLOCK_M} rows of each group"
        )
    return signal[: groups * blocks].view(groups, blocks)


def set_signals(signals: Array, masked_m: Array) -> None:
    """Sets the signal of each block that has rows. The stream orders this after the GEMM's stores."""
    first_rows = torch.arange(
        0, signals.shape[1] * BLOCK_M, BLOCK_M, dtype=masked_m.dtype, device=masked_m.device
    )
    torch.lt(first_rows, masked_m[:, None], out=signals)
