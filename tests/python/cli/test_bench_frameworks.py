"""The suite `frameworks`."""

import pytest

from ridgeline._cli.bench import libraries, runner
from ridgeline._cli.bench.frameworks import JaxDrawAndSum, JaxMatmul, MlxMlp
from ridgeline._ops.devices import find_device


@pytest.mark.parametrize(
    ("framework", "workload"),
    [
        ("jax", JaxDrawAndSum(50, 90)),
        ("jax", JaxMatmul(8)),
        pytest.param("ridgeline_mlx", MlxMlp(32, 16, 48, "float32"), marks=pytest.mark.mlx_extension),
    ],
    ids=str,
)
def test_both_sides_are_right_and_another_result_is_not(framework, workload):
    pytest.importorskip(framework)
    library = libraries.NumpyLibrary(0)
    operands = workload.operands(library)
    ours, peer = (call() for call in workload.contenders(library, find_device("cpu"), operands).values())
    assert workload.is_right(library, operands, ours)
    assert workload.is_right(library, operands, peer)
    assert not workload.is_right(library, operands, ours * 1.05)


def test_a_case_is_left_out_if_its_framework_is_absent(monkeypatch):
    monkeypatch.setattr(libraries, "installed", lambda name: None)
    with pytest.raises(ValueError, match="no case on cpu matches 'jax'"):
        runner.run(["frameworks"], "cpu", "jax", 0)
