"""DeepGEMM itself, as a peer."""

import contextlib
import sys
from typing import Any

from ridgeline._cli.bench.libraries import Library, installed
from ridgeline._ops.devices import Device

DEEP_GEMM, DEEP_GEMM_MASKED = "deep_gemm", "deep_gemm masked"


def installed_deep_gemm(library: Library, device: Device) -> Any:
    """Returns the module, configured for its best speed, or None if it cannot run here."""
    if library.name != "torch" or device.architecture != "sm_90":
        return None
    try:
        # It may print a warning, and standard output may be meant for JSON alone.
        with contextlib.redirect_stdout(sys.stderr):
            module = installed(DEEP_GEMM)
    except AssertionError:  # Its import raises this if there is no CUDA toolkit to compile with.
        return None
    # With the compatibility folder on the path, that name is our own module.
    if module is None or module.__name__ != DEEP_GEMM:
        return None
    module.set_pdl(True)
    return module
