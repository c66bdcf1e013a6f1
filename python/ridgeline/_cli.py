"""The `ridgeline` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from ridgeline import __version__, _info, options
from ridgeline._bench import report, runner
from ridgeline._bench.suites import SUITES
from ridgeline._schema import dtype_name

_USAGE_ERROR = 2
_WRONG_RESULT = 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_ERROR, f"{self.prog}: {message}\n")


def _shape(text: str) -> tuple[int, int, int]:
    sizes = text.lower().replace(",", "x").split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"'{text}' is not MxNxK with positive sizes, such as 128x4096x4096")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ridgeline", description="Kernels for neural-network inference.")
    parser.add_argument("--version", action="version", version=f"ridgeline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    bench = commands.add_parser("bench", help="check and time ridgeline beside the installed peers")
    bench.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: a sample of each"
    )
    bench.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one present")
    bench.add_argument(
        "--match", metavar="TEXT", default="", help="only cases whose group or name contains this"
    )
    bench.add_argument("--seed", type=int, help="for the drawn shapes and the inputs; default: a fresh one")
    bench.set_defaults(run=_bench)

    info = commands.add_parser("info", help="show the devices, and the kernel that a shape would get")
    info.add_argument(
        "shape", nargs="?", type=_shape, metavar="MxNxK", help="x is M x K and the weight N x K"
    )
    info.add_argument("--dtype", type=dtype_name, default="bfloat16", help="default: bfloat16")
    info.add_argument("--activation", help="as for ridgeline.linear")
    info.add_argument("--batch-invariant", action="store_true", help="as for ridgeline.options")
    info.add_argument("--allow-tf32", action="store_true", help="as for ridgeline.options")
    info.add_argument(
        "--compat-path",
        action="store_true",
        help="print only the folder that, on PYTHONPATH, makes `deep_gemm` and `hpc` ridgeline's",
    )
    info.set_defaults(run=_show_info)

    for command in (bench, info):
        command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
    return parser


def _console() -> Console:
    # Into a file or a pipe, rows are never folded.
    return Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 200)


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=1))


def _bench(arguments: argparse.Namespace) -> int:
    results = runner.run(arguments.suites, arguments.device, arguments.match, arguments.seed)
    if arguments.json:
        _print_json(results)
    else:
        report.show(results, _console())
    wrong = [case["name"] for case in results["cases"] if not case["correct"]]
    if wrong:
        print(f"ridgeline bench: wrong results, not timed: {', '.join(wrong)}", file=sys.stderr)
    return _WRONG_RESULT if wrong else 0


def _show_compat_path(arguments: argparse.Namespace) -> int:
    if arguments.shape is not None:
        raise ValueError("--compat-path takes no shape")
    folder = str(Path(__file__).resolve().parent / "compat" / "_path")
    if arguments.json:
        _print_json({"compat_path": folder})
    else:
        print(folder)
    return 0


def _show_info(arguments: argparse.Namespace) -> int:
    if arguments.compat_path:
        return _show_compat_path(arguments)
    with options(batch_invariant=arguments.batch_invariant, allow_tf32=arguments.allow_tf32):
        found = _info.gather(arguments.shape, arguments.dtype, arguments.activation)
    if arguments.json:
        _print_json(found)
    else:
        _info.show(found, _console())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (TypeError, ValueError) as error:
        print(f"ridgeline {arguments.command}: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return 130
