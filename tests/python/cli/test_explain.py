import gzip
import json

import pytest

from harness.tools import DATA, Program, trace_path


def causes(command, path):
    findings = command.json("explain", path)["findings"]
    assert all(
        0.05 <= finding["share"] < 1 and finding["evidence"] and finding["fix"] for finding in findings
    )
    return [finding["cause"] for finding in findings]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bias_as_matrix", ["unfused_epilogue"]),
        ("bias_in_epilogue", []),
        ("launch_bound", ["launch_bound"]),
        ("sync_in_loop", ["host_sync"]),
        ("misaligned", ["misaligned"]),
        ("two_streams", ["cross_stream", "launch_bound"]),
    ],
)
def test_real_traces(command, name, expected):
    assert causes(command, trace_path(name)) == expected


@pytest.mark.parametrize("path", sorted(DATA.glob("faults/*.json.gz")), ids=lambda path: path.name)
def test_other_real_programs(command, path):
    cause = path.name.partition(".")[0]
    assert causes(command, path)[:1] == ([] if cause == "healthy" else [cause])


def test_the_saving_is_what_the_fix_saved(command):
    before, after = (
        command.json("explain", trace_path(name)) for name in ("bias_as_matrix", "bias_in_epilogue")
    )
    assert before["findings"][0]["saving_ms"] == pytest.approx(before["span_ms"] - after["span_ms"], rel=0.15)


def test_the_time_adds_up(command):
    got = command.json("explain", trace_path("sd15_unet"))
    assert sum(got["classes"].values()) + got["idle_ms"] == pytest.approx(got["span_ms"], rel=1e-3)
    assert all(got["floors"][name] <= time for name, time in got["classes"].items())
    assert "upper bounds, since profiling slows the host" in command("explain", trace_path("sd15_unet")).out


SQUARE, SCORES, HEADS = [4096, 4096], [64, 1024, 1024], [64, 1024, 64]


def bias_and_activation(program):
    program.gemm()
    program.call("aten::add", [SQUARE, [4096]], 45)
    program.call("aten::relu", [SQUARE], 22)


def waiting(program):
    program.gemm(2048, 25)
    program.synchronize()


def transposing(program):
    program.call("aten::copy_", [SQUARE, SQUARE], 110, strides=[[4096, 1], [1, 4096]])
    program.gemm()


def attention_in_steps(program):
    program.call("aten::bmm", [HEADS, [64, 64, 1024]], 55)
    program.call("aten::mul", [SCORES], 90)
    program.call("aten::_softmax", [SCORES], 150, values=[-1])
    program.call("aten::bmm", [SCORES, HEADS], 55)


def changing_streams(program):
    for stream in (7, 9):
        program.runtime("cudaStreamWaitEvent", 40)
        program.gemm(2048, 25, stream=stream)


def overlapping_streams(program):
    for stream in (7, 9):
        program.gemm(stream=stream)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Program.gemm, []),
        (overlapping_streams, []),
        (bias_and_activation, ["unfused_epilogue"]),
        (waiting, ["host_sync"]),
        (transposing, ["layout_copy"]),
        (attention_in_steps, ["unfused_attention"]),
        (changing_streams, ["cross_stream"]),
        (lambda program: program.gemm(64, 2), ["launch_bound"]),
        (lambda program: program.gemm(2050, 90), ["misaligned"]),
        (lambda program: program.gemm(4096, 600), ["slow_kernel"]),
    ],
)
def test_made_up_programs(command, tmp_path, step, expected):
    program = Program()
    for _ in range(20):
        step(program)
    program.synchronize()
    assert causes(command, program.save(tmp_path / "trace")) == expected


def edited(tmp_path, name, edit):
    trace = json.loads(gzip.decompress(trace_path(name).read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if edit(event) is not False]
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    return tmp_path / "trace.json"


def test_a_trace_with_no_shapes(command, tmp_path):
    def drop_shapes(event):
        event["args"] = {name: value for name, value in event.get("args", {}).items() if "Input" not in name}

    path = edited(tmp_path, "sync_in_loop", drop_shapes)
    assert causes(command, path) == ["host_sync"]
    assert "record_shapes=True" in command("explain", path).out
    simulated = command.json("simulate", path)
    assert (simulated["modelled"], "no shapes" in simulated["missing"][0]) == (0, True)
    assert "Modelled 0 of 40" in command("simulate", path).out


def test_launches_are_also_found_by_their_time(command, tmp_path):
    path = edited(tmp_path, "resnet50", lambda event: event.get("args", {}).pop("External id", None))
    assert (
        command.json("explain", path)["shapes"] == command.json("explain", trace_path("resnet50"))["shapes"]
    )


def test_a_trace_of_the_cpu(command, tmp_path):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profiler:
        torch.nn.Conv2d(4, 8, 3)(torch.ones(1, 4, 10, 10)).relu()
    profiler.export_chrome_trace(str(tmp_path / "cpu.json"))
    got = command.json("explain", tmp_path / "cpu.json")
    assert (got["findings"], got["classes"]["conv_3x3"] > 0) == ([], True)
    assert "no GPU activity" in command("explain", tmp_path / "cpu.json").out
    assert (
        max(op["flops"] for op in command.json("simulate", tmp_path / "cpu.json")["ops"]) == 2 * 64 * 8 * 36
    )


def test_a_graph_replay(command, tmp_path):
    def as_replay(event):
        if event.get("cat") in ("cuda_driver", "kernel"):
            event["args"]["correlation"] = 1
        if event.get("cat") == "cuda_driver":
            event.update(name="cudaGraphLaunch", ts=0)

    got = command.json("explain", edited(tmp_path, "launch_bound", as_replay))
    assert (got["findings"], got["shapes"][0]["count"]) == ([], 200)
    assert "200 kernels ran in a CUDA graph" in got["missing"][0]


def test_an_unknown_card_and_odd_events(command, tmp_path):
    program = Program(card="NVIDIA B300")
    program.gemm(4096, 600)
    program.call("aten::mm", [[0, 4], "x"], 1)
    program.events += [7, {"ph": "X", "cat": "kernel", "ts": "soon"}]
    path = program.save(tmp_path / "trace")
    got = command.json("explain", path)
    assert (got["floors"], got["findings"]) == (None, [])
    assert ("2 events could not" in got["missing"][0], "Pass --device" in got["missing"][1]) == (True, True)
    assert command.json("explain", path, "--device", "h200")["findings"][0]["cause"] == "slow_kernel"


def test_bad_files(command, tmp_path):
    (tmp_path / "cut.gz").write_bytes(trace_path("resnet50").read_bytes()[:9000])
    (tmp_path / "empty").write_text('{"traceEvents": []}')
    for path, message in [
        (tmp_path / "cut.gz", "truncated"),
        (tmp_path / "empty", "no operator and no kernel"),
        (tmp_path / "absent", "cannot read"),
        (tmp_path, "cannot read"),
        (DATA / "apple_stable_diffusion.json", "is not a PyTorch profiler trace"),
    ]:
        assert message in command.error("explain", path)


def copy_in(program, memory, microseconds=900):
    program.call("aten::copy_", [[4096, 4096]] * 2, microseconds, kernel=f"Memcpy HtoD ({memory} -> Device)")


@pytest.mark.parametrize("memory", ["Pageable", "Pinned"])
def test_a_copy_from_the_host_is_a_transfer(command, tmp_path, memory):
    program = Program()
    copy_in(program, memory)
    program.gemm()
    got = command.json("explain", program.save(tmp_path / "trace"))
    (finding,) = got["findings"]
    assert (got["classes"]["transfer"], got["classes"]["transpose"]) == (0.9, 0)
    assert (finding["cause"], finding["saving_ms"]) == ("transfer", 0.9)
    assert ("pin it" in finding["fix"]) == (memory == "Pageable")


def test_a_transfer_beside_a_kernel_costs_nothing(command, tmp_path):
    program = Program()
    copy_in(program, "Pinned", 170)
    program.gemm(stream=8)
    copy, kernel = (event for event in program.events if event["cat"] == "kernel")
    kernel["ts"] = copy["ts"] + 1
    assert causes(command, program.save(tmp_path / "trace")) == []


def test_a_launch_belongs_to_the_operator_around_it_whatever_its_id(command, tmp_path):
    program = Program(card="NVIDIA A100-PG509-200")
    copy_in(program, "Pageable")
    program.call("aten::view", [[4]], 1)
    del program.events[-2:]
    for event in program.events[1:3]:
        event["args"]["External id"] = program.events[-1]["args"]["External id"]
    got = command.json("explain", program.save(tmp_path / "trace"))
    assert ([row["name"] for row in got["shapes"]], got["device"]["name"]) == (["aten::copy_"], "a100")


@pytest.mark.parametrize(
    ("name", "count", "values", "advised"),
    [("aten::mm", 2, (), True), ("aten::_softmax", 1, (-1, False), False), ("aten::sigmoid", 1, (), False)],
)
def test_only_kernels_that_exist_are_advised(command, tmp_path, name, count, values, advised):
    program = Program()
    program.call(name, [[4096, 4096]] * count, 5000, values)
    (finding,) = command.json("explain", program.save(tmp_path / "trace"))["findings"]
    assert (finding["cause"], "ridgeline" in finding["fix"]) == ("slow_kernel", advised)
