"""DeepGEMM's settings. Unlike `ridgeline.options`, they hold for the whole process."""

from dataclasses import dataclass

import torch

from ridgeline._ops.devices import find_device
from ridgeline.compat._arguments import checked_integer, checked_sizes

__all__ = [
    "get_batch_invariant",
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_batch_invariant",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]

# The tile height that DeepGEMM pads each group to on Hopper.
HOPPER_GROUP_ALIGNMENT = 128


@dataclass(slots=True)
class _Settings:
    batch_invariant: bool = True
    compile_only: bool = False
    num_sms: int = 0
    pdl: bool = False
    tc_util: int = 100
    group_alignment: int = HOPPER_GROUP_ALIGNMENT


settings = _Settings()


def _sms_present() -> int:
    if not torch.cuda.is_available():
        return 0
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_num_sms(num_sms: int) -> None:
    """Sets the most SMs that a GEMM may occupy. 0 means all."""
    settings.num_sms = checked_integer("set_num_sms", "num_sms", num_sms, 0, _sms_present() or 2**31 - 1)


def get_num_sms() -> int:
    """Returns the limit, or else the current GPU's number of SMs.

    With no GPU it is the number of CPU threads.
    """
    return settings.num_sms or _sms_present() or find_device("cpu").processors


def set_batch_invariant(enabled: bool) -> None:
    """DeepGEMM lacks this. False lets a row's bits depend on the other rows, which allows faster kernels."""
    if enabled not in (False, True):
        raise TypeError(f"set_batch_invariant: enabled is {enabled!r}, but must be True or False")
    settings.batch_invariant = bool(enabled)


def get_batch_invariant() -> bool:
    return settings.batch_invariant


def use_deterministic_algorithms(enabled: bool) -> None:
    """DeepGEMM's later name for `set_batch_invariant`."""
    set_batch_invariant(enabled)


def get_deterministic_algorithms() -> bool:
    return settings.batch_invariant


def set_compile_mode(mode: int) -> None:
    """In mode 1 a GEMM only compiles its kernel, so here it does nothing. SGLang warms up in it."""
    settings.compile_only = checked_integer("set_compile_mode", "mode", mode, 0, 1) == 1


def get_compile_mode() -> int:
    return int(settings.compile_only)


def set_pdl(enabled: bool) -> None:
    """The value is only stored, since ridgeline decides how its kernels are launched."""
    settings.pdl = bool(enabled)


def get_pdl() -> bool:
    return settings.pdl


def set_tc_util(percent: int) -> None:
    """The value is only stored, as in DeepGEMM on Hopper. 0 means 100."""
    settings.tc_util = checked_integer("set_tc_util", "percent", percent, 0, 100) or 100


def get_tc_util() -> int:
    return settings.tc_util


def set_ignore_compile_dims(enabled: bool) -> None:
    """Has no effect, since nothing is compiled at run time."""


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """Has no effect: it steers DeepGEMM's choice of tiles, which no result depends on."""
    pair = multiple if isinstance(multiple, tuple | list) else (multiple, multiple)
    checked_sizes("set_block_size_multiple_of", "multiple", pair, 2)
