"""Checks the setting, vLLM's release and the device, and installs the parts that were asked for."""

import functools
import importlib

import ridgeline
from ridgeline import _native

PARTS = ("linear", "experts", "attention", "norms")
# The plug-in subclasses vLLM's internal classes, which change in most releases.
RELEASES = ("0.26", "0.36")


def parts_named(name: str, setting: str) -> tuple[str, ...]:
    words = {word.strip() for word in setting.lower().split(",")} - {""}
    if words in ({"1"}, {"true"}):
        return PARTS
    if not words or not words <= set(PARTS):
        raise ValueError(
            f"ridgeline: {name} is {setting!r}, but must be 1, 0, or a list from {', '.join(PARTS)}"
        )
    return tuple(part for part in PARTS if part in words)


def check_release(name: str, version: str) -> None:
    if ".".join(version.split(".")[:2]) not in RELEASES:
        raise RuntimeError(
            f"ridgeline {ridgeline.__version__} supports vLLM {' and '.join(RELEASES)}, "
            f"but this is vLLM {version}. Install one of those, or unset {name} to run without ridgeline."
        )


def _reason_to_stand_aside(name: str) -> str | None:
    from vllm import envs
    from vllm.platforms import current_platform

    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if current_platform.device_type == "cpu":
        return None
    # This asks NVML, so it starts no CUDA context in a process that may still fork.
    if not current_platform.is_cuda() or not current_platform.is_device_capability(90):
        return "the device is not a Hopper GPU"
    if not _native.built_with_cuda():
        raise RuntimeError(
            f"ridgeline was built without CUDA. Install it with nvcc on the PATH, or unset {name}."
        )
    return None


@functools.cache
def install(name: str, setting: str) -> None:
    import vllm

    parts = parts_named(name, setting)
    check_release(name, vllm.__version__)
    from ridgeline._integrations.vllm import report

    # vLLM keys its compiled models on the variables in this table, and passes them on to Ray's workers.
    # Without the entry, it would load a model that was compiled for other kernels and other layouts.
    importlib.import_module("vllm.envs").environment_variables[name] = lambda: (ridgeline.__version__, *parts)
    if (reason := _reason_to_stand_aside(name)) is not None:
        report.logger.warning("ridgeline leaves every layer to vLLM, since %s", reason)
        return
    for part in parts:
        importlib.import_module(f"ridgeline._integrations.vllm.{part}").install()
    report.install(parts)
