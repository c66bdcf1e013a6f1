"""The `ridgeline` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from rich.console import Console

from ridgeline import __version__, options
from ridgeline._cli import info
from ridgeline._cli.bench import report, runner
from ridgeline._cli.bench.suites import SUITES
from ridgeline._cli.tools import calibration, comparison, explanation, simulation, workloads
from ridgeline._cli.tools.display import Display, show
from ridgeline._cli.tools.files import printable
from ridgeline._ops.schema import dtype_name

_USAGE_ERROR = 2
_FAILURE = 1
# Each module has its own folder, so that one can be put on the path without the other. If SGLang can import
# `hpc`, it calls functions that ridgeline's version lacks.
_COMPAT_FOLDERS = {"deep_gemm": "_path", "hpc": "_hpc_path"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_ERROR, f"{self.prog}: {message}\n")


def _shape(text: str) -> tuple[int, int, int]:
    sizes = text.lower().replace(",", "x").split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"'{text}' is not MxNxK with positive sizes, such as 128x4096x4096")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def _page_path(text: str) -> Path:
    """Checks that the page can be written before a benchmark starts, since one takes minutes."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def _add_bench(commands: Any) -> None:
    bench = commands.add_parser("bench", help="check and time ridgeline beside the installed peers")
    bench.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: a sample of each"
    )
    bench.add_argument("--device", help="cpu, cuda, cuda:N or webgpu; default: a CUDA GPU, or else the CPU")
    bench.add_argument(
        "--match", metavar="TEXT", default="", help="only cases whose group or name contains this"
    )
    bench.add_argument("--seed", type=int, help="for the random shapes and the inputs; default: a fresh one")
    bench.set_defaults(run=_bench)


def _add_tools(commands: Any) -> None:
    compare = commands.add_parser("compare", help="compare two runs of `bench --json`, or two traces")
    compare.add_argument("first", type=Path, metavar="A.json")
    compare.add_argument("second", type=Path, metavar="B.json")
    compare.add_argument(
        "--threshold", type=float, default=2.0, metavar="PERCENT", help="the least change to flag; default: 2"
    )
    compare.set_defaults(run=_compare)

    simulate = commands.add_parser("simulate", help="predict a workload's time, with no GPU")
    simulate.add_argument(
        "workload", nargs="?", help=f"{', '.join(workloads.ARCHITECTURES)}, a file of operations, or a trace"
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    simulate.add_argument("--device", **several, help="names or files of profiles; default: h100")
    simulate.add_argument("--kernels", **several, help="such as vendor, ridgeline, roofline or theoretical")
    simulate.add_argument("--from-measured", action="store_true", help="scale a trace's measured times")
    simulate.add_argument("--steps", type=int, default=1, metavar="N", help="multiplies the totals")
    for name, unit in (("batch", "N"), ("size", "PIXELS"), ("tokens", "N")):
        simulate.add_argument(f"--{name}", type=int, metavar=unit, help="of a built-in workload")
    simulate.add_argument(
        "--calibrate",
        action="store_true",
        help="measure this machine, or its --device cpu|cuda:N|webgpu, and write a profile",
    )
    simulate.set_defaults(run=_simulate)

    explain = commands.add_parser("explain", help="say why a PyTorch profiler trace is slow")
    explain.add_argument("trace", type=Path)
    explain.add_argument("--device", help="the name or file of a profile; default: that of the trace's card")
    explain.set_defaults(run=_explain)


def _add_info(commands: Any) -> None:
    command = commands.add_parser("info", help="show the devices, and the kernel that a shape would get")
    command.add_argument(
        "shape", nargs="?", type=_shape, metavar="MxNxK", help="x is M x K and the weight N x K"
    )
    command.add_argument("--dtype", type=dtype_name, default="bfloat16", help="default: bfloat16")
    command.add_argument("--activation", help="as for ridgeline.linear")
    command.add_argument("--batch-invariant", action="store_true", help="as for ridgeline.options")
    command.add_argument("--allow-tf32", action="store_true", help="as for ridgeline.options")
    command.add_argument(
        "--compat-path",
        nargs="?",
        const="deep_gemm",
        choices=_COMPAT_FOLDERS,
        help="print only the folder that, on PYTHONPATH, makes this module ridgeline's; default: deep_gemm",
    )
    command.set_defaults(run=_show_info)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ridgeline", description="Kernels for neural-network inference.")
    parser.add_argument("--version", action="version", version=f"ridgeline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_bench, _add_tools, _add_info):
        add(commands)
    for name, command in commands.choices.items():
        command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        if name != "info":
            command.add_argument(
                "--html", type=_page_path, metavar="FILE", help="also write a page with charts"
            )
    return parser


def _console() -> Console:
    # When the output is a file or a pipe, it is wide enough that rows do not wrap.
    return Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 200)


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=1))


def _present(
    arguments: argparse.Namespace, document: dict[str, Any], display: Callable[[Any], Display]
) -> None:
    if arguments.json:
        _print_json(document)
    else:
        show(display(document), _console())
    if arguments.html is not None:
        from ridgeline._cli.tools.page import page  # Matplotlib takes a second to import.

        try:
            arguments.html.write_text(page(display(document)), "utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {arguments.html}: {error.strerror}") from None


def _protect(page: Path | None, *inputs: Path) -> None:
    if page is not None and page.exists() and any(path.exists() and page.samefile(path) for path in inputs):
        raise ValueError(f"--html would overwrite the input {page}")


def _bench(arguments: argparse.Namespace) -> int:
    results = runner.run(arguments.suites, arguments.device, arguments.match, arguments.seed)
    _present(arguments, results, report.display)
    wrong = [case["name"] for case in results["cases"] if not case["correct"]]
    if wrong:
        print(f"ridgeline bench: wrong results, not timed: {', '.join(wrong)}", file=sys.stderr)
    return _FAILURE if wrong else 0


def _compare(arguments: argparse.Namespace) -> int:
    _protect(arguments.html, arguments.first, arguments.second)
    document = comparison.compare(arguments.first, arguments.second, arguments.threshold)
    for warning in document["warnings"] if arguments.json else ():
        print(f"ridgeline compare: {printable(warning)}", file=sys.stderr)
    _present(arguments, document, comparison.display)
    return _FAILURE if document["regressions"] else 0


def _calibrate(arguments: argparse.Namespace) -> int:
    if arguments.workload or arguments.kernels or arguments.html or arguments.device[1:]:
        raise ValueError("--calibrate takes only one --device, and --json")
    profile = calibration.measure(next(iter(arguments.device), None))
    path = calibration.save(profile)
    if arguments.json:
        _print_json({"name": path.stem, "path": str(path), "profile": msgspec.to_builtins(profile)})
    else:
        rates = f"{profile.flops_per_second / 1e12:.3g} TFLOP/s, {profile.bytes_per_second / 1e9:.4g} GB/s"
        print(f"{profile.card}: {rates}. Wrote {path}; use it as --device {path.stem}")
    return 0


def _simulate(arguments: argparse.Namespace) -> int:
    if arguments.calibrate:
        return _calibrate(arguments)
    if arguments.workload is None:
        raise ValueError("name a workload, before any --device or --kernels")
    devices, kernels = (
        [name for value in values for name in value.split(",")]
        for values in (arguments.device, arguments.kernels)
    )
    _protect(arguments.html, *map(Path, (arguments.workload, *devices)))
    workload = workloads.load(
        arguments.workload, batch=arguments.batch, size=arguments.size, tokens=arguments.tokens
    )
    _present(
        arguments,
        simulation.simulate(workload, devices or ["h100"], kernels, arguments.steps, arguments.from_measured),
        simulation.display,
    )
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    _protect(arguments.html, arguments.trace)
    _present(arguments, explanation.explain(arguments.trace, arguments.device), explanation.display)
    return 0


def _show_compat_path(arguments: argparse.Namespace) -> int:
    if arguments.shape is not None:
        raise ValueError("--compat-path takes no shape")
    folder = str(Path(__file__).resolve().parents[1] / "compat" / _COMPAT_FOLDERS[arguments.compat_path])
    if arguments.json:
        _print_json({"compat_path": folder})
    else:
        print(folder)
    return 0


def _show_info(arguments: argparse.Namespace) -> int:
    if arguments.compat_path:
        return _show_compat_path(arguments)
    with options(batch_invariant=arguments.batch_invariant, allow_tf32=arguments.allow_tf32):
        found = info.gather(arguments.shape, arguments.dtype, arguments.activation)
    if arguments.json:
        _print_json(found)
    else:
        info.show(found, _console())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a file need not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (TypeError, ValueError) as error:
        print(f"ridgeline {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python would flush into the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILURE
    except KeyboardInterrupt:
        return 130
