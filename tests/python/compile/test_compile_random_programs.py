"""Seeded random programs, full of views, writes in place and changes of shape, against eager PyTorch."""

import os

import pytest

torch = pytest.importorskip("torch")

from harness.compiled import assert_like_eager, compiled  # noqa: E402
from harness.programs import random_program  # noqa: E402
from ridgeline._compile import costs  # noqa: E402

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.slow]

PROGRAMS = int(os.environ.get("RIDGELINE_TEST_PROGRAMS", "120"))


@torch.no_grad()
def compare(seed, device, caplog, **settings):
    function, inputs, source = random_program(seed, device)
    print(source)
    ours = compiled(function, **settings)
    for call in range(5 if device == "cuda" else 1):
        assert_like_eager(ours, function, inputs, call)
    # AOTAutograd cannot trace some writes through as_strided, and such a graph runs as it is.
    if "as_strided() is non-compositional" in caplog.text:
        caplog.clear()


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(device, seed, caplog):
    compare(seed, device, caplog, dynamic=seed % 6 == 0)


@pytest.mark.parametrize("seed", range(PROGRAMS // 10))
def test_program_through_inductor(device, seed, caplog, monkeypatch):
    monkeypatch.setattr(costs, "is_worth_fusing", lambda graph: True)
    compare(-1 - seed, device, caplog, inductor=True)
