"""What can be simulated: a built-in architecture, a file of operations or a trace."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ridgeline import _native
from ridgeline._cli.tools import files, operators
from ridgeline._cli.tools.traces import Trace, is_trace, read_trace
from ridgeline._cli.tools.work import Operation, Work, estimated, is_sound

FORMAT, FORMAT_VERSION = "ridgeline-workload", 1

# The default batch, size and tokens of each built-in architecture.
ARCHITECTURES = {
    "sd15": (2, 512, 77),
    "sdxl": (2, 1024, 77),
    "flux": (1, 1024, 512),
    "wan": (1, None, 32760),
    "llama": (1, None, 2048),
    "llama-decode": (1, None, 1024),
}
_PIXELS_PER_LATENT = 8
_SIZE_MULTIPLE = 64
_MOST_SETTING = {"batch": 1 << 16, "size": 1 << 14, "tokens": 1 << 24}

_Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 40)]
_VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass
class Workload:
    name: str
    operations: list[Operation]
    missing: list[str] = field(default_factory=list)
    trace: Trace | None = None  # Only if it has the times of a GPU.


class _Linear(msgspec.Struct):
    m: _Size
    n: _Size
    k: _Size
    b: _Size = 1
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"

    def works(self) -> list[Work]:
        size = _VALUE_BYTES[self.dtype]
        sizes = {"batch": self.b, "rows": self.m, "columns": self.n, "depth": self.k, "value_bytes": size}
        return [
            {
                "kind": "linear",
                **sizes,
                "misaligned": size == 2 and self.n > 1 and (self.n | self.k) % 8 != 0,
                "odd": (self.n | self.k) % 2 != 0,
            }
        ]


class _Fp8(_Linear):
    def works(self) -> list[Work]:
        return [super().works()[0] | {"value_bytes": 1}]


class _Grouped(msgspec.Struct):
    groups: _Size
    rows: _Size
    n: _Size
    k: _Size

    def works(self) -> list[Work]:
        return _Fp8(self.rows, self.n, self.k, self.groups).works()


class _Attention(msgspec.Struct):
    b: _Size
    h: _Size
    sq: _Size
    sk: _Size
    d: _Size
    kv_h: _Size | None = None
    causal: bool = False
    peer: str = "cudnn"

    def works(self) -> list[Work]:
        work = operators.attention(self.b, self.h, self.kv_h or self.h, self.sq, self.sk, self.d, self.causal)
        return [work | {"flash2": self.peer == "fa2"}]


class _Conv(msgspec.Struct):
    n: _Size
    hw: _Size
    cin: _Size
    cout: _Size
    r: _Size
    stride: _Size = 1
    groups: _Size = 1
    bias: bool = False

    def works(self) -> list[Work]:
        if self.cin % self.groups or self.cout % self.groups:
            raise ValueError("cin and cout must be multiples of groups")
        side = (self.hw + self.r // 2 * 2 - self.r) // self.stride + 1
        work = {
            **{"kind": "conv", "batch": self.n, "columns": self.cout, "depth": self.cin},
            **{"height": self.hw, "width": self.hw, "out_height": side, "out_width": side},
            **{
                "filter_size_h": self.r,
                "filter_size_w": self.r,
                "stride": self.stride,
                "groups": self.groups,
            },
        }
        return [work, operators.bias_pass(work)] if self.bias else [work]


class _Row(msgspec.Struct):
    suite: str
    case: Any = None


_SUITES: dict[str, Any] = {
    "linear": _Linear,
    "fp8": _Fp8,
    "grouped": _Grouped,
    "attention": _Attention,
    "conv": _Conv,
}


def operations_of_row(line: bytes | bytearray, where: str) -> list[Operation]:
    row = files.decoded(line, _Row, where, "an operation")
    if row.suite not in _SUITES:
        return [Operation(row.suite, str(row.case or ""), estimated())]
    fields = files.decoded(line, _SUITES[row.suite], where, f"an operation of the suite '{row.suite}'")
    try:
        first, *bias = works = fields.works()
        if not all(map(is_sound, works)):
            raise ValueError("its arrays are too large")
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return [
        Operation(row.suite, _shapes_of(first), first),
        *(Operation("bias", _shapes_of(work), work) for work in bias),
    ]


def _shapes_of(work: Work) -> str:
    batch, rows, columns, k = (work.get(name, 1) for name in ("batch", "rows", "columns", "depth"))
    if work["kind"] == "conv":
        filter_size = f"{work['filter_size_h']}x{work['filter_size_w']}" + (
            f" stride {work['stride']}" if work["stride"] > 1 else ""
        )
        return f"{batch} x {work['height']}x{work['width']} x {k}>{columns}, {filter_size}"
    if work["kind"] == "attention":
        return f"{batch}x{work['heads']} x {rows}x{columns} x {k}"
    if work["kind"] == "linear":
        return (f"{batch} x " if batch > 1 else "") + f"{rows}x{columns}x{k}"
    return f"{rows}x{columns}" if rows > 1 else str(columns)


def _read_rows(content: bytearray, path: Path) -> list[Operation]:
    lines = [
        (f"{path}, line {number}", line)
        for number, line in enumerate(content.splitlines(), 1)
        if line.strip()
    ]
    if lines and "format" in files.decoded(lines[0][1], dict, path, "a workload or a trace"):
        files.check_format(lines.pop(0)[1], path, "a workload", FORMAT, FORMAT_VERSION)
    if not lines:
        raise ValueError(f"{path} holds no operation")
    return [operation for where, line in lines for operation in operations_of_row(line, where)]


def _architecture(name: str, **given: int | None) -> Workload:
    settings = dict(zip(_MOST_SETTING, ARCHITECTURES[name], strict=True))
    for setting, value in given.items():
        if value is not None and settings[setting] is None:
            raise ValueError(f"{name} has no {setting}")
        if value is not None and (type(value) is not int or not 0 < value <= _MOST_SETTING[setting]):
            raise ValueError(
                f"{setting} is {value}, but must be a whole number from 1 to {_MOST_SETTING[setting]}"
            )
        settings[setting] = value or settings[setting]
    batch, size, tokens = (value or 0 for value in settings.values())
    if size % _SIZE_MULTIPLE:
        raise ValueError(f"size is {size}, but must be a multiple of {_SIZE_MULTIPLE}")
    works = _native.architecture(name, batch, size // _PIXELS_PER_LATENT, tokens)
    title = ", ".join([name, *(f"{setting} {value}" for setting, value in settings.items() if value)])
    return Workload(
        title, [Operation(w["kind"] if w["role"] == "none" else w["role"], _shapes_of(w), w) for w in works]
    )


def load(
    workload: Any,
    inputs: tuple[Any, ...] = (),
    keywords: dict[str, Any] | None = None,
    **settings: int | None,
) -> Workload:
    is_named = isinstance(workload, str | os.PathLike)
    if is_named and (inputs or keywords):
        raise ValueError(
            "only a module takes inputs" + "".join(f", such as {name}" for name in list(keywords or ())[:1])
        )
    if is_named and workload in ARCHITECTURES:
        return _architecture(workload, **settings)
    for setting, value in settings.items():
        if value is not None:
            raise ValueError(f"{setting} is only for {', '.join(ARCHITECTURES)}")
    if not is_named:
        from ridgeline._cli.tools import modules

        return Workload(type(workload).__name__, modules.record(workload, inputs, keywords or {}))
    path = Path(workload)
    if not path.exists():
        raise ValueError(f"there is no file {path}; built-in workloads are {', '.join(ARCHITECTURES)}")
    content = files.read_bytes(path)
    if is_trace(content):
        trace = read_trace(content, path)
        return Workload(path.name, trace.operations, trace.missing, trace if trace.activities else None)
    operations = _read_rows(content, path)
    unknown = dict.fromkeys(operation.name for operation in operations if not operation.has_rule)
    return Workload(
        path.name,
        operations,
        [
            f"The suite '{name}' is unknown, so each of its operations counts as only one launch."
            for name in unknown
        ],
    )
