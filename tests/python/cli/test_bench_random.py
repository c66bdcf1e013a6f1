"""The `random` suite."""

import numpy as np
import pytest

from ridgeline._cli.bench import libraries
from ridgeline._cli.bench.random import Normals, NormalSum, Sum
from ridgeline._cli.bench.workload import OURS
from ridgeline._ops.devices import find_device


@pytest.mark.parametrize(
    "workload",
    [Normals(50, 90, "threefry_legacy"), NormalSum(50, 90), NormalSum(50, 90, stored=True), Sum(50, 90, 0)],
    ids=str,
)
def test_peers_do_the_same_work_and_one_bad_element_fails(workload):
    pytest.importorskip("jax")
    library = libraries.NumpyLibrary(0)
    operands = workload.operands(library)
    results = {
        name: call() for name, call in workload.contenders(library, find_device("cpu"), operands).items()
    }
    ours = results.pop(OURS)
    (peer,) = results.values()
    np.testing.assert_allclose(peer, ours, rtol=1e-5, atol=1e-4)
    assert workload.is_right(library, operands, ours)
    ours.flat[-1] += 0.01
    assert not workload.is_right(library, operands, ours)
