"""The GEMM's compiled tiles, and forcing each configuration of one."""

import re
from typing import NamedTuple

import pytest

import ridgeline as rl
from harness.backends import emulated, sampled
from harness.trial import Trial
from ridgeline import _native


class Tile(NamedTuple):
    family: str
    rows: int
    columns: int
    ping_pong: bool = False

    @property
    def path(self):
        return "portable" if self.family.startswith("portable") else "hopper"

    def __str__(self):
        return f"{self.family} {self.rows}x{self.columns}{' ping-pong' if self.ping_pong else ''}"

    def runs(self, kernel):
        return re.match(f"{self}( (?!ping)|$)", kernel) is not None


def tiles_of(family):
    if family.startswith("portable"):
        return [
            Tile(family, *size)
            for *size, scaled in _native.portable_tiles()
            if scaled != (family == "portable")
        ]
    return [Tile(*tile) for tile in _native.tiles() if tile[0] == family]


def kernels_of(trial, tile):
    return [name for name in trial.kernels() if tile.runs(name)]


def run_all(backend, case, tile, num_sms=0):
    trial = Trial(backend, case)
    with rl.options(num_sms=num_sms, allow_tf32=True):
        names = kernels_of(trial, tile)
        for name in sampled(names, 1):
            trial.run(name)
    return names


def assert_repeatable(backend, case, feature):
    """A thousand unsynchronised calls of the best kernel with `feature` in its name give the same bits."""
    if emulated():
        pytest.skip("the emulator repeats itself")
    torch = backend.torch
    trial = Trial(backend, case)
    name = next(name for name in trial.kernels() if feature in name)
    trial.run(name)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    with rl._ops.options.forced_kernel(name):
        for _ in range(50):
            results = [trial.call(None) for _ in range(20)]
            differences += (torch.stack(results) != trial.out.array).sum()
    assert differences.item() == 0
