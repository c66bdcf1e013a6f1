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
    def is_software(self) -> bool:
        """Whether it is a WebGPU device that runs on the CPU, such as lavapipe."""
        return self.architecture.endswith("software")

    @property
    def label(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


def devices(*kinds: str) -> list[Device]:
    """Lists the devices of these kinds: by default CUDA's and then the CPU. Listing WebGPU's opens it."""
    if "webgpu" in kinds:
        from ridgeline._frameworks.webgpu.library import offer_installed

        offer_installed()
    return [Device(**fields) for kind in kinds or ("cuda", "cpu") for fields in _native.devices(kind)]


def find_device(label: str) -> Device:
    present = devices("webgpu") if label.startswith("webgpu") else devices()
    for device in present:
        if label in (device.label, device.kind):
            return device
    raise ValueError(f"there is no device '{label}'; this machine has {', '.join(d.label for d in present)}")
