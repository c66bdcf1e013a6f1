"""Lists all that is public. After an addition, run this file into tests/data/interface.txt."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import ridgeline
from ridgeline._cli.main import _parser

HEADERS = Path(__file__).parents[3] / "include/ridgeline"


def public_modules():
    found = pkgutil.walk_packages(ridgeline.__path__, "ridgeline.")
    names = ["ridgeline", *(module.name for module in found if "._" not in module.name)]
    return map(importlib.import_module, names)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def lines_of(name, value):
    ours = getattr(value, "__module__", "").startswith("ridgeline")
    yield name + (signature(value) if callable(value) and ours else "")
    if inspect.isclass(value) and ours:
        fields = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        for member in sorted({*vars(value), *fields}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                yield f"{name}.{member}{signature(method) if inspect.isfunction(method) else ''}"


def python_lines():
    for module in public_modules():
        names = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        for name in sorted(names):
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))


def command_lines():
    (commands,) = _parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        for action in command._actions:
            yield f"ridgeline {name} {' '.join(action.option_strings) or action.dest.upper()}"


def declarations(header, pattern):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", (HEADERS / header).read_text(), flags=re.DOTALL)
    return [" ".join(found.split()) for found in re.findall(pattern, text, re.DOTALL)]


def lines():
    return [
        *python_lines(),
        *command_lines(),
        *declarations("ridgeline.h", r"typedef \w+ \{.*?\} \w+|(?<=\nRL_API )[^;]+|#define RL_EVERY[^\n]+"),
        *declarations(
            "ridgeline.hpp", r"(?<=\ninline )(?!void throw_)[^;]+?\)(?= \{)|(?:struct|class) \w+ : [^{]+"
        ),
        *declarations("device.h", r"(?<=\nRL_API )[^;]+"),
        *declarations("device.hpp", r"(?<=\ninline )[^;=]+?\)(?= \{)|class \w+"),
    ]


if __name__ == "__main__":
    print(*lines(), sep="\n")
