import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=900, check=False
    )


def run_python(script):
    """The output of a script in a fresh process."""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
