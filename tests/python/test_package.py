"""The built extension depends on no framework, and the source keeps to its layers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.process import ROOT, python, run_python
from ridgeline import _native

BELOW_BACKENDS = ("core", "problem", "backend/backend.h", "backend/options.h", "backend/plan.h")
BELOW_KERNELS = (*BELOW_BACKENDS, "backend/cuda/plan")
# What each folder may include, apart from itself.
LAYERS = {
    "src/core": [],
    "src/problem": ["core"],
    "src/backend/cpu": [*BELOW_BACKENDS],
    "src/backend/cuda/plan": [*BELOW_BACKENDS],
    "src/backend/cuda/common": [*BELOW_KERNELS],
    "src/backend/cuda/sm80": [*BELOW_KERNELS, "backend/cuda/common"],
    "src/backend/cuda/sm90": [*BELOW_KERNELS, "backend/cuda/common"],
    "src/backend/cuda": [*BELOW_BACKENDS],
    "src/backend/webgpu": [*BELOW_BACKENDS],
    "src/dispatch": [
        *BELOW_BACKENDS,
        *(f"backend/{name}/backend.h" for name in ("cpu", "cuda", "webgpu")),
        "ridgeline/",
    ],
    "src/ops": [*BELOW_BACKENDS, "dispatch"],
    "src/sim": [*BELOW_KERNELS],
    "bindings": [
        *BELOW_KERNELS,
        "backend/webgpu/backend.h",
        "backend/cpu/checksum.h",
        "ridgeline/deferred.h",
        "dispatch",
        "sim",
        "python",
        "xla",
    ],
    "include/ridgeline": ["ridgeline"],
}
GENERATED = ("wgmma_shapes.inc", "hopper_gemm_kernels.h", "portable_gemm_kernels.h")


def sources(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert files
    return [(path, path.read_text()) for path in files]


@pytest.mark.parametrize("folder", LAYERS)
def test_includes_point_downward(folder):
    allowed = (folder.removeprefix("src/"), *LAYERS[folder], *GENERATED)
    for path, text in sources(folder):
        for header in re.findall(r'#include "(.+)"', text):
            assert header.startswith(allowed), f"{path} includes {header}"
        # core/ uses CUDA's conversions only when nvcc compiles it.
        if folder.endswith("plan") or not folder.startswith(("src/backend/cuda", "src/core")):
            assert not re.search(r"#include <(cuda|torch|ATen)", text), path


def test_inline_assembly_is_in_one_folder():
    for path, text in sources("src"):
        assert path.parent.name == "ptx" or not re.search(r"\basm\b", text), path


def test_the_public_interface_is_pinned():
    """A pinned line may gain an optional argument or a last field, and may never lose anything."""
    pytest.importorskip("torch")
    listing = python("-P", ROOT / "tests/python/harness/interface.py")
    pinned = (ROOT / "tests/data/interface.txt").read_text()
    assert listing.stdout.splitlines() == pinned.splitlines(), listing.stderr


def test_type_information_ships():
    assert {"py.typed", "_native.pyi"} <= {path.name for path in Path(_native.__file__).parent.iterdir()}


def test_works_without_any_framework():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "cupy"]))
import ridgeline as rl
assert "numpy" not in sys.modules
import numpy as np
print(rl.linear(np.ones(3, np.float32), np.ones((1, 3), np.float32)))
assert "ml_dtypes" not in sys.modules
"""
    assert run_python(script) == "[3.]"


def test_torch_may_be_imported_later_and_first_met_while_compiling():
    pytest.importorskip("torch")
    script = """
import sys, ridgeline as rl
assert "torch" not in sys.modules
import torch
print(torch.compile(lambda x: rl.linear(x, x), fullgraph=True, backend="aot_eager")(torch.ones(1, 3)).item())
"""
    assert run_python(script) == "3.0"


def test_compiling_does_not_read_the_table_of_modules():
    """PyTorch 2.11 fails if the table changes while it reads it."""
    pytest.importorskip("torch")
    script = """
import ridgeline as rl, torch
def keep(guards):
    print(len(guards) > 0, [guard.name for guard in guards if "sys.modules" in guard.name])
    return [True] * len(guards)
layer = lambda x: rl.linear(x, rl.quantize(x, "fp8_e4m3"))
torch.compile(layer, fullgraph=True, backend="eager", options={"guard_filter_fn": keep})(torch.ones(2, 128))
"""
    assert set(run_python(script).splitlines()) == {"True []"}


@pytest.mark.skipif(shutil.which("readelf") is None, reason="needs binutils")
def test_binary_links_no_framework_driver_or_vendor_library():
    assert _native.__file__.endswith(".abi3.so")
    listing = subprocess.check_output(
        ["readelf", "-W", "--dynamic", "--dyn-syms", _native.__file__], text=True
    )
    assert "PyInit__native" in listing
    assert not re.findall(
        r"libcu\w+|libtorch|libc10|libpython|aoti_|_ZN2at|_ZN3c10|_ZN5torch| cuda[A-Z]\w+", listing
    )
