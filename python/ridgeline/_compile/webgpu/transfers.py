"""Moves a graph's tensors to and from the device. Weights stay there between calls."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

import ridgeline
from ridgeline._compile.derived import stamp_of
from ridgeline._frameworks.webgpu import array
from ridgeline._frameworks.webgpu.array import DeviceArray

_SAMPLED_VALUES = 16


def upload(tensor: Any) -> DeviceArray:
    return array.upload(ridgeline.to_numpy(tensor))


def download(values: DeviceArray) -> Any:
    host = array.download(values)
    return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))


@dataclass
class _Resident:
    stamp: list[Any]
    # A view of a few of the host's values, and what they were. It also keeps the stamp's address from reuse.
    probe: Any
    probed: bytes
    values: DeviceArray
    transformed: DeviceArray | None = None


# By the identity of the weight. All graphs share it, and an entry goes when its weight does.
_residents: dict[int, _Resident] = {}
_lock = threading.RLock()


def _resident(weight: Any) -> _Resident:
    """Uploads the weight again if it has changed.

    PyTorch does not count a write through `.data`, so some of the values are compared too.
    """
    stamp = stamp_of([weight])
    with _lock:
        found = _residents.get(id(weight))
        if found is not None and found.stamp == stamp and found.probe.tobytes() == found.probed:
            return found
        if found is None:
            weakref.finalize(weight, _residents.pop, id(weight), None)
        host = ridgeline.to_numpy(weight)
        flat = host.ravel("K")
        # An odd step does not keep to one column. A weight that is not dense has no flat view, and is
        # compared whole.
        probe = flat[:: flat.size // _SAMPLED_VALUES | 1] if flat.base is not None else host
        values = upload(weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight)
        _residents[id(weight)] = _Resident(stamp, probe, probe.tobytes(), values)
        return _residents[id(weight)]


def resident_weight(weight: Any) -> DeviceArray:
    return _resident(weight).values


def resident_winograd_filters(weight: Any) -> DeviceArray | None:
    """None if the filters are too few to gain from Winograd's convolution."""
    resident = _resident(weight)
    if resident.transformed is None:
        resident.transformed = ridgeline.prepare(resident.values, "conv2d")._transformed
    return resident.transformed
