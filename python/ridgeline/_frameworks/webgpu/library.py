"""Finds the installed implementations of WebGPU, for the extension to load."""

import functools
import importlib.util
import os
import warnings
from pathlib import Path

from ridgeline import _native

# The release whose extensions src/backend/webgpu/runtime/dawn.h describes.
_DAWN_RELEASE = "v20261009.190412"


def wgpu_native_path() -> Path | None:
    """That of the library in the package `wgpu`, which is not imported."""
    spec = importlib.util.find_spec("wgpu")
    folders = (spec and spec.submodule_search_locations) or ()
    return next(
        (path for folder in folders for path in Path(folder).glob("resources/*wgpu_native-release.*")), None
    )


def _offer_dawn() -> None:
    # The wheel exports no symbols, so its own binding must give us the function that finds the rest.
    from wgpudawn._lib import dawn_version, ffi, lib

    if dawn_version != _DAWN_RELEASE:
        warnings.warn(
            f"ridgeline: wgpudawn has Dawn {dawn_version}, but only {_DAWN_RELEASE} can be used: "
            "pip install 'ridgeline[dawn]'",
            stacklevel=1,
        )
        return
    _native.offer_webgpu("Dawn", int(ffi.cast("uintptr_t", ffi.addressof(lib, "wgpuGetProcAddress"))))


@functools.cache
def offer_installed() -> None:
    """Dawn comes first, since only it has subgroup matrices."""
    # Triton, which PyTorch's compiler imports, crashes if it is loaded after the LLVM of a Mesa driver.
    if importlib.util.find_spec("triton") is not None:
        importlib.import_module("triton")
    if os.environ.get("RIDGELINE_WEBGPU_LIBRARY"):
        return
    if importlib.util.find_spec("wgpudawn") is not None:
        _offer_dawn()
    if (path := wgpu_native_path()) is not None:
        _native.offer_webgpu(str(path), 0)
