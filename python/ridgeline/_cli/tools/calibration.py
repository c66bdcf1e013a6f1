"""`ridgeline simulate --calibrate`: measures a device, and writes its profile."""

import itertools
from pathlib import Path

import msgspec

from ridgeline._cli.bench import runner
from ridgeline._cli.tools import profiles
from ridgeline._cli.tools.profiles import Profile


def measure(device_label: str | None) -> Profile:
    device, ceilings, fp32_flops_per_second = runner.probe(device_label)
    return Profile(
        profiles.FORMAT,
        profiles.FORMAT_VERSION,
        card=device.name,
        source="measured",
        architecture=device.architecture,
        processors=device.processors,
        cache_bytes=device.cache_bytes,
        launch_us=ceilings.launch_us,
        bytes_per_second=ceilings.read_bytes_per_second,
        flops_per_second=ceilings.flops_per_second,
        fp8_flops_per_second=ceilings.fp8_flops_per_second,
        fp32_flops_per_second=fp32_flops_per_second,
        notes="By `ridgeline simulate --calibrate`. The launch time and the FP8 rate are assumed.",
    )


def save(profile: Profile) -> Path:
    """Saves the profile as `local`, or as the first of `local-2`, `local-3` and so on that is free."""
    names = itertools.chain(["local"], (f"local-{number}" for number in itertools.count(2)))
    path = next(path for name in names if not (path := profiles.user_folder() / f"{name}.json").exists())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    return path
