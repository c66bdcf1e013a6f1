"""The harness must notice the faults that it exists to catch."""

import numpy as np
import pytest

from harness.backends import GUARD_BYTES, NumpyBackend
from harness.trial import Trial, linear


def plant_nan(trial):
    trial.out.array[5, 7] = np.nan


def drop_tile(trial):
    trial.out.array[64:, 64:] = 0


def miss_by_two_units(trial):
    row, column = np.unravel_index(np.abs(trial.expected.value).argmax(), trial.out.array.shape)
    trial.out.array.view(np.uint16)[row, column] += 2


def overrun_by_one(trial):
    trial.out.buffer[-GUARD_BYTES : -GUARD_BYTES + 2] = 0


def write_padding(trial):
    trial.out.buffer[GUARD_BYTES + 2 * trial.out.array.shape[1]] = 0


def write_input(trial):
    trial.inputs["b"].array[0, 0] += 1


@pytest.mark.parametrize("integers", [True, False])
@pytest.mark.parametrize(
    "fault", [plant_nan, drop_tile, miss_by_two_units, overrun_by_one, write_padding, write_input]
)
def test_fault_is_caught(fault, integers):
    trial = Trial(NumpyBackend(), linear(70, 80, 90, integers=integers, layouts={"out": "padded"}))
    trial.call(trial.out.array)
    fault(trial)
    with pytest.raises(AssertionError):
        trial.judge()


def test_unwritten_result_is_caught():
    with pytest.raises(AssertionError, match="elements are wrong"):
        Trial(NumpyBackend(), linear(3, 4, 5)).judge()
