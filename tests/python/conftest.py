import pytest

from harness.backends import BACKENDS, gpu

GPU = pytest.mark.gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu() is None:
        pytest.skip("needs a GPU")


@pytest.fixture(params=["numpy", pytest.param("torch-cuda", marks=GPU), pytest.param("cupy", marks=GPU)])
def backend(request):
    return BACKENDS[request.param]()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture
def hopper():
    if gpu() is None or gpu().architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return BACKENDS["torch-cuda"]()
