import os

import pytest

from harness.backends import BACKENDS, EmulatedBackend, emulated, gpu, gpu_path, sampling
from harness.tools import CommandLine

# Or JAX would take most of the GPU from the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU = pytest.mark.gpu
KERNEL_FIXTURES = {"hopper", "portable", "tensor_cores"}


def pytest_ignore_collect(collection_path):
    """Importing the other test files would need the CPU back end, which an emulated build lacks."""
    if (
        emulated()
        and collection_path.match("test_*.py")
        and "mark.emulated" not in collection_path.read_text()
    ):
        return True
    return None


def pytest_collection_modifyitems(items):
    """An emulated build runs only the marked tests that are given a device."""
    if not emulated():
        return
    placed = {"backend", "device", *KERNEL_FIXTURES}
    items[:] = [
        item for item in items if item.get_closest_marker("emulated") and placed & set(item.fixturenames)
    ]


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and sampling():
        pytest.skip("takes long in the emulator")
    if (
        item.get_closest_marker("gpu")
        and gpu() is None
        and not (emulated() and KERNEL_FIXTURES & set(item.fixturenames))
    ):
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    """WebGPU supports only some operations, so a test's `backend` includes it only if the test is marked."""
    own = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" not in metafunc.fixturenames or own:
        return
    names = ["numpy", pytest.param("torch-cuda", marks=GPU), pytest.param("cupy", marks=GPU)]
    mark = metafunc.definition.get_closest_marker("also_webgpu")
    if mark and mark.args != (False,) and not emulated():
        names.append(pytest.param("webgpu", marks=pytest.mark.webgpu))
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def webgpu():
    return BACKENDS["webgpu"]()


@pytest.fixture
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
def fresh_compiler(caplog):
    """Where compiling fails, the back end only logs that, and still gives the right result."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    caplog.set_level("DEBUG", "ridgeline")
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name == "ridgeline"]


def backend_on(path):
    if gpu_path() != path:
        pytest.skip(f"needs a GPU on the {path} path")
    return EmulatedBackend() if emulated() else BACKENDS["torch-cuda"]()


@pytest.fixture
def hopper():
    return backend_on("hopper")


@pytest.fixture
def portable():
    return backend_on("portable")


@pytest.fixture
def tensor_cores(request):
    """On the path of the test's `tile`, or else on either."""
    tile = getattr(request.node, "callspec", None) and request.node.callspec.params.get("tile")
    return backend_on(tile.path if tile else gpu_path() or "hopper")


@pytest.fixture(autouse=True)
def own_configuration(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's device profiles."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no configuration"))


@pytest.fixture
def command(capsys):
    return CommandLine(capsys)
