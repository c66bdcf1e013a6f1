"""The devices that ridgeline can see."""

from dataclasses import dataclass

from ridgeline import _native


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    name: str
    architecture: str
    path: str
    processors: int
    cache_bytes: int
    bytes_per_second: float
    unusable_because: str

    @property
    def label(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


def devices() -> list[Device]:
    """Lists the devices, with the GPUs first."""
    return [Device(**fields) for fields in _native.devices()]


def find_device(label: str) -> Device:
    present = devices()
    for device in present:
        if label in (device.label, device.kind):
            return device
    raise ValueError(f"there is no device '{label}'; this machine has {', '.join(d.label for d in present)}")
