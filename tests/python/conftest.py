import os
import re

import pytest

from harness.backends import BACKENDS, EmulatedBackend, emulated, gpu
from harness.tools import CommandLine

# Or JAX would take most of the GPU from the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU = pytest.mark.gpu
KERNEL_TESTS = re.compile(
    r"test_(hopper_.*|.*products|quantize|fill|grouped_linear|moe.*|attention|conv|norms|mlp|hpc"
    r"|deep_gemm_grouped|random|sum)"
)


def pytest_ignore_collect(collection_path):
    if emulated() and collection_path.match("test_*.py") and not KERNEL_TESTS.fullmatch(collection_path.stem):
        return True
    return None


def pytest_collection_modifyitems(items):
    # The others test the CPU back end, which an emulated build lacks.
    if emulated():
        items[:] = [item for item in items if {"backend", "hopper", "device"} & set(item.fixturenames)]


def pytest_runtest_setup(item):
    if (
        item.get_closest_marker("gpu")
        and gpu() is None
        and not (emulated() and "hopper" in item.fixturenames)
    ):
        pytest.skip("needs a GPU")


@pytest.fixture(params=["numpy", pytest.param("torch-cuda", marks=GPU), pytest.param("cupy", marks=GPU)])
def backend(request):
    return EmulatedBackend() if emulated() else BACKENDS[request.param]()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture
def jax_device(device):
    """Makes it JAX's default."""
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    with jax.default_device(jax.devices(device)[0]):
        yield jax.devices(device)[0]


@pytest.fixture
def fresh_compiler():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def hopper():
    if emulated():
        return EmulatedBackend()
    if gpu() is None or gpu().architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return BACKENDS["torch-cuda"]()


@pytest.fixture(autouse=True)
def own_configuration(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's device profiles."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no configuration"))


@pytest.fixture
def command(capsys):
    return CommandLine(capsys)
