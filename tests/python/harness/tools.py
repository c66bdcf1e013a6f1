"""Running the command line, and making up profiler traces."""

import json

from harness.process import ROOT
from ridgeline._cli.main import main

DATA = ROOT / "tests/data"
H100 = "NVIDIA H100 80GB HBM3"


def trace_path(name):
    return DATA / f"traces/{name}.json.gz"


class CommandLine:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        try:
            got = main(list(map(str, arguments)))
        except SystemExit as exit:
            got = exit.code
        output = self._capsys.readouterr()
        assert got == status, output.err
        return output

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def error(self, *arguments):
        output = self(*arguments, status=2)
        assert (output.out, output.err.count("\n")) == ("", 1)
        return output.err


class Program:
    """Simulates a host that takes `host_us` for each call, ahead of a GPU that runs the calls in order."""

    def __init__(self, host_us=8, card=H100):
        self.events, self._card = [], card
        self._host_us, self._host, self._device = host_us, 0, 0

    def _add(self, category, name, begin, length, **details):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": 1,
                "tid": 1,
                "ts": begin,
                "dur": length,
                "args": details,
            }
        )

    def call(self, name, shapes, microseconds, values=(), kernel="kernel", stream=7, strides=None):
        ids = {"External id": len(self.events), "correlation": len(self.events)}
        inputs = {
            "Input Dims": [*shapes, *[[]] * len(values)],
            "Input type": ["c10::Half"] * len(shapes) + ["Scalar"] * len(values),
            "Concrete Inputs": [""] * len(shapes) + list(map(str, values)),
        }
        self._add(
            "cpu_op",
            name,
            self._host,
            self._host_us - 0.5,
            **ids,
            **inputs,
            **({"Input Strides": strides} if strides else {}),
        )
        self._host += self._host_us
        self._add("cuda_runtime", "cudaLaunchKernel", self._host - 3, 2, **ids)
        begin = max(self._host, self._device + 1)
        self._add("kernel", kernel, begin, microseconds, **ids, stream=stream, device=0)
        self._device = begin + microseconds

    def gemm(self, side=4096, microseconds=177, **settings):
        self.call("aten::mm", [[side, side]] * 2, microseconds, **settings)

    def runtime(self, name, microseconds):
        self._add("cuda_runtime", name, self._host, microseconds)
        self._host += microseconds

    def synchronize(self):
        self.runtime("cudaDeviceSynchronize", max(2, self._device + 5 - self._host))

    def save(self, path):
        path.write_text(
            json.dumps({"deviceProperties": [{"id": 0, "name": self._card}], "traceEvents": self.events})
        )
        return path
