"""Moves a graph's tensors to and from the device. Weights stay there between calls."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

import ridgeline
from ridgeline import _native
from ridgeline._compile.derived import stamp_of
from ridgeline._frameworks.webgpu import array
from ridgeline._frameworks.webgpu.array import DeviceArray


def upload(tensor: Any) -> DeviceArray:
    return array.upload(ridgeline.to_numpy(tensor))


def download(values: DeviceArray) -> Any:
    host = array.download(values)
    return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))


@dataclass
class _Resident:
    stamp: list[Any]
    host: Any  # A NumPy view of the weight. It also keeps the stamp's address from reuse.
    checksum: int
    values: DeviceArray
    transformed: DeviceArray | None = None


# By the identity of the weight. All graphs share it, and an entry goes when its weight does.
_residents: dict[int, _Resident] = {}
_lock = threading.RLock()


def _checksum(host: Any) -> int:
    dense = host.ravel("K")
    return _native.host_checksum(dense.ctypes.data, dense.nbytes)


def resident_weight(weight: Any, frozen: bool = False) -> DeviceArray:
    """Uploads the weight again if it has changed.

    PyTorch does not count a write through `.data` or NumPy, so unless the weight is frozen it is read whole.
    """
    stamp = stamp_of([weight])
    with _lock:
        found = _residents.get(id(weight))
        if found is not None and found.stamp == stamp and (frozen or found.checksum == _checksum(found.host)):
            return found.values
        if found is None:
            weakref.finalize(weight, _residents.pop, id(weight), None)
        host = ridgeline.to_numpy(weight)
        values = upload(weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight)
        _residents[id(weight)] = _Resident(stamp, host, _checksum(host), values)
        return values


def resident_winograd_filters(weight: Any) -> DeviceArray | None:
    """Follows `resident_weight`. None if the filters are too few to gain from Winograd's convolution."""
    resident = _residents[id(weight)]
    if resident.transformed is None:
        resident.transformed = ridgeline.prepare(resident.values, "conv2d")._transformed
    return resident.transformed
