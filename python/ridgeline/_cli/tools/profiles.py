"""Device profiles: those that ship, and the user's own."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ridgeline import _native
from ridgeline._cli.tools import files

FORMAT, FORMAT_VERSION = "ridgeline-device", 1
CLASSES = _native.class_names()
_SHIPPED = Path(__file__).with_name("devices")

_Rate = Annotated[float, msgspec.Meta(ge=1e3, le=1e24)]


class Calibration(msgspec.Struct, forbid_unknown_fields=True):
    source: str
    efficiencies: dict[str, Annotated[float, msgspec.Meta(ge=1e-6)]]


class Profile(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: str
    format_version: int
    card: str
    source: Literal["measured", "data sheet"]
    architecture: str
    processors: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    cache_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)]
    launch_us: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    bytes_per_second: _Rate
    flops_per_second: _Rate
    fp8_flops_per_second: _Rate
    fp32_flops_per_second: _Rate
    notes: str = ""
    kernels: dict[str, Calibration] = {}


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ridgeline" / "devices"


def _paths() -> dict[str, Path]:
    """The user's profiles come last, and so replace shipped ones of the same name."""
    folders = (_SHIPPED, user_folder())
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.json"))}


def _read(path: Path) -> Profile:
    content = files.read_bytes(path)
    files.check_format(content, path, "a device profile", FORMAT, FORMAT_VERSION)
    profile: Profile = files.decoded(content, Profile, path, "a device profile")
    for name, calibration in profile.kernels.items():
        if unknown := set(calibration.efficiencies) - set(CLASSES):
            raise ValueError(
                f"{path}: kernels '{name}' name the class '{min(unknown)}'; choose from {', '.join(CLASSES)}"
            )
    return profile


def shipped(name: str) -> Profile:
    return _read(_SHIPPED / f"{name}.json")


def canonical(name: str) -> str:
    """A profile's name may be typed in any case."""
    paths = _paths()
    if name in paths or Path(name).exists():
        return name
    return next((known for known in paths if known.casefold() == name.strip().casefold()), name)


def find(name: str) -> Profile:
    """Loads a profile by its name, or from the file at that path."""
    paths, name = _paths(), canonical(name)
    if name not in paths and not Path(name).exists():
        raise ValueError(f"there is no device '{name}'; give a file, or choose from {', '.join(paths)}")
    return _read(paths.get(name, Path(name)))


def name_for_card(card: str) -> str | None:
    """The profile of that very card, or else one whose name is a word of the card's, as a100 is."""
    paths = _paths()
    for name, path in reversed(paths.items()):
        if _read(path).card == card:
            return name
    words = re.findall("[a-z0-9]+", card.casefold().replace("rtx ", "rtx"))
    return next((name for name in paths if name.casefold() in words), None)


def card_warning(card: str, profile: Profile) -> list[str]:
    if profile.card == card:
        return []
    return [f"The trace is from '{card}', but the profile is of '{profile.card}', whose rates may differ."]


def vendor_constants() -> tuple[float, ...]:
    """Returns the fitted constants, in the order of the fields of `VendorConstants` in C++."""
    groups = msgspec.json.decode(Path(__file__).with_name("vendor_constants.json").read_bytes())
    return tuple(value for group in groups.values() for value in group.values())
