import codecs
import gzip
import json
import statistics
import subprocess
import sys
from collections import Counter

import pytest

import ridgeline as rl
from harness.tools import DATA, trace_path
from ridgeline._cli.bench import floor, networks, timing
from ridgeline._cli.tools import files, profiles

APPLE = json.loads((DATA / "apple_stable_diffusion.json").read_text())["tables"]
ROW = '{"suite": "linear", "m": 64, "n": 128, "k": 256}'


def on_apple(command, kernels):
    return command.json(
        "simulate", "sd15", "--device", "m1-max", "--steps", 30, "--tokens", 903, "--kernels", kernels
    )


@pytest.mark.parametrize("kernels", ["theoretical", "theoretical-winograd"])
def test_turner_s_theoretical_tables(command, kernels):
    got, table = on_apple(command, kernels), APPLE[kernels]
    assert not any(got["classes"][name] for name in got["classes"].keys() - table["classes"].keys())
    for name, published in table["classes"].items():
        assert got["classes"][name] == pytest.approx(
            published["ms"], abs=50 if published["ms"] >= 1000 else 0.1
        )
        assert 100 * got["classes"][name] / got["total_ms"] == pytest.approx(published["percent"], abs=0.06)


@pytest.mark.parametrize("kernels", ["mps", "mfa-gemm", "mfa-flash", "mfa-flash-winograd"])
def test_turner_s_simulated_totals(command, kernels):
    got = on_apple(command, kernels)
    assert got["total_ms"] == pytest.approx(1000 * APPLE[kernels]["total_s"], rel=0.01)
    assert "calibrated to Philip Turner" in got["kernels_source"]


@pytest.mark.parametrize(
    ("workload", "network", "depths"),
    [
        ("flux", "flux, 6 blocks", {"transformer_blocks": 19, "single_transformer_blocks": 38}),
        ("wan", "wan, 2 blocks", {"blocks": 30}),
    ],
)
def test_the_diffusion_transformers_have_the_work_of_diffusers_own(workload, network, depths):
    torch = pytest.importorskip("torch")
    pytest.importorskip("diffusers")
    model = networks.build(network, "meta", torch.bfloat16)
    for name, depth in depths.items():
        setattr(model, name, torch.nn.ModuleList([getattr(model, name)[0]] * depth))
    shapes = networks.NETWORKS[network].shapes
    inputs = {name: torch.empty(shape, device="meta", dtype=torch.bfloat16) for name, shape in shapes.items()}
    built_in, recorded = rl.simulate(workload), rl.simulate(model, **inputs)
    flops = [
        sum(op["flops"] for op in got["ops"] if op["class"] != "normalization")
        for got in (built_in, recorded)
    ]
    assert flops[0] == pytest.approx(flops[1], rel=1e-6)
    assert built_in["total_ms"] == pytest.approx(recorded["total_ms"], rel=0.15)


def test_a_decoding_step_streams_the_weights_and_the_cache():
    ops = rl.simulate("llama-decode", batch=4, tokens=8192)["ops"]
    streamed = [
        sum(op["bytes"] for op in ops if op["class"] == name)
        for name in ("other_gemm", "self_attention_gemm")
    ]
    assert streamed == pytest.approx([2 * 7.505e9, 4 * 8192 * 32 * 2 * 1024 * 2], rel=0.01)


def test_inductor_makes_one_kernel_of_a_run_of_passes():
    torch = pytest.importorskip("torch")
    x = torch.empty(8192, 4096, device="meta", dtype=torch.bfloat16)

    def launches(kernels):
        got = rl.simulate(lambda x: ((x.float() * 2).tanh() + 1).bfloat16() @ x.T, x, kernels=kernels)
        return [op["us"] for op in got["ops"] if op["us"]]

    assert len(launches("vendor")) == 6
    assert launches("inductor") == pytest.approx(
        [rl.simulate(torch.neg, x)["ops"][0]["us"], launches("vendor")[-1]]
    )


def test_the_architectures_have_the_real_models_gemms():
    def gemms(workload):
        ops = rl.simulate(workload)["ops"]
        return Counter((op["class"], op["flops"]) for op in ops if op["flops"])

    assert gemms("sd15") == gemms(trace_path("sd15_unet"))
    assert sum(
        flops * count for (name, flops), count in gemms("sdxl").items() if name != "normalization"
    ) == pytest.approx(13522.5e9, rel=1e-5)
    layers = sum(op["flops"] for op in rl.simulate("llama", tokens=1)["ops"] if op["class"] == "other_gemm")
    assert layers == pytest.approx(2 * 7.505e9, rel=1e-3)


@pytest.mark.parametrize(
    "name", ["timings/h100_drawn", "timings/h100_listed", "timings/h200_listed", "unseen/h100_shapes"]
)
@pytest.mark.parametrize(("suite", "bound"), [("linear", 0.08), ("attention", 0.08), ("conv", 0.1)])
def test_the_vendor_s_kernels(name, suite, bound):
    path = DATA / f"{name}.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    pairs = zip(rl.simulate(path, device=path.name[:4])["ops"], rows, strict=True)
    assert (
        statistics.median(abs(op["us"] / row["us"] - 1) for op, row in pairs if row["suite"] == suite) < bound
    )


def test_sdxl_whose_time_no_fit_saw():
    assert rl.simulate("sdxl")["total_ms"] == pytest.approx(46.1, rel=0.1)


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize(("kernels", "field"), [("vendor", "ms"), ("ridgeline-no-inductor", "ms_ridgeline")])
def test_unseen_networks(card, kernels, field):
    errors = [
        abs(
            rl.simulate(DATA / f"unseen/{row['model']}.json.gz", device=card, kernels=kernels)["total_ms"]
            / row[field]
            - 1
        )
        for row in map(json.loads, (DATA / f"unseen/{card}.jsonl").read_text().splitlines())
        if field in row
    ]
    assert statistics.mean(errors) < 0.07
    assert statistics.quantiles(errors)[-1] < 0.1


@pytest.mark.parametrize("name", ["timings/h100_drawn_with_ridgeline", "unseen/h100_shapes"])
@pytest.mark.parametrize(("suite", "bound"), [("linear", 0.08), ("attention", 0.08), ("conv", 0.1)])
def test_our_own_kernels(name, suite, bound, tmp_path):
    """Each row was timed by itself after a rest, so each is a workload of its own."""
    errors, path = [], tmp_path / "row.jsonl"
    for line in (DATA / f"{name}.jsonl").read_text().splitlines():
        if (row := json.loads(line))["suite"] == suite:
            path.write_text(line)
            errors.append(
                abs(1000 * rl.simulate(path, kernels="ridgeline")["total_ms"] / row["us_ridgeline"] - 1)
            )
    assert statistics.median(errors) < bound


def test_only_a_trace_s_shapes_count(command, tmp_path):
    trace = json.loads(gzip.decompress(trace_path("misaligned").read_bytes()))
    for event in trace["traceEvents"]:
        event["dur"] = event.get("dur", 0) * (9 if event.get("cat") == "kernel" else 1)
    (tmp_path / "slow.json").write_text(json.dumps(trace))
    assert (
        command.json("simulate", tmp_path / "slow.json")["ops"]
        == rl.simulate(trace_path("misaligned"))["ops"]
    )


def test_a_ranking(command):
    arguments = (
        "simulate",
        "sd15",
        "--device",
        "h100",
        "a100",
        "--kernels",
        "vendor,ridgeline",
        "--steps",
        2,
    )
    got = command.json(*arguments)
    assert [(run["kernels"], run["device"]["name"]) for run in got["ranking"]] == [
        ("ridgeline", "h100"),
        ("vendor", "h100"),
        ("vendor", "a100"),
    ]
    assert got["total_ms"] == pytest.approx(2 * sum(op["us"] for op in got["ops"]) / 1000)
    text = command(*arguments).out
    for phrase in (
        "no kernels 'ridgeline' on a100",
        "HBM3, measured",
        "from a data sheet",
        "Modelled 952 of 952",
    ):
        assert phrase in text


def test_marks_line_ends_and_blank_lines_change_nothing(tmp_path):
    rows = ['{"format": "ridgeline-workload", "format_version": 1}', ROW, '{"suite": "mystery"}']
    (tmp_path / "rows").write_text("\n".join(rows[1:]))
    clean = rl.simulate(tmp_path / "rows")
    assert (clean["modelled"], clean["operations"], clean["not_modelled"]) == (1, 2, ["mystery"])
    profile = (profiles._paths()["h100"]).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        for name, lines in (("rows", rows), ("card", profile.splitlines())):
            (tmp_path / name).write_bytes(("\r\n" + "\r\n\r\n".join(lines) + "\r\n").encode(encoding))
        assert rl.simulate(tmp_path / "rows", device=tmp_path / "card")["ops"] == clean["ops"]


@pytest.mark.parametrize("kernels", ["vendor", "ridgeline", "roofline"])
@pytest.mark.parametrize("size", [1, 3, 2**13, 2**31 + 1])
def test_extreme_sizes_have_a_time(tmp_path, kernels, size):
    rows = [
        *({"suite": suite, "m": size, "n": 8, "k": size} for suite in ("linear", "fp8")),
        {"suite": "grouped", "groups": size, "rows": 1, "n": 1, "k": 1},
        {"suite": "attention", "b": 1, "h": 2, "sq": size, "sk": size, "d": size % 1000, "causal": True},
        {"suite": "conv", "n": 1, "hw": 2, "cin": size, "cout": size, "r": 4, "stride": 9, "groups": size},
        {"suite": "conv", "n": size, "hw": 1, "cin": 1, "cout": 64, "r": 3, "bias": True},
    ]
    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    assert all(0 < op["us"] < 1e30 for op in rl.simulate(tmp_path / "rows", kernels=kernels)["ops"][:-1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no operation"),
        (b"\x89PNG\r\n", "is not a workload or a trace"),
        (ROW.encode() + b"\n\n" + ROW.encode()[:20], "line 3 is not an operation"),
        (ROW.replace("64", "-1").encode(), "Expected `int` >= 1 - at `$.m`"),
        (b'{"suite": "attention", "b": 1}', "missing required field `h`"),
        (b'{"format": "ridgeline-workload", "format_version": 2}', "format version 2"),
        (codecs.BOM_UTF8 + b'{"traceEvents": [{"ph": "X"', "is not a PyTorch profiler trace"),
        (gzip.compress(ROW.encode(), mtime=0)[:-9], "truncated or damaged gzip"),
        (gzip.compress(b" " * 2**21, mtime=0), "more than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(command, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(files, "MOST_BYTES", 1 << 20)
    (tmp_path / "file").write_bytes(content)
    assert message in command.error("simulate", tmp_path / "file")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a workload"),
        (["sd16"], "built-in workloads are sd15"),
        (["sd15", "--device", "tpu"], "choose from a100, h100"),
        (["sd15", "--kernels", "mps"], "no kernels 'mps' on h100"),
        (["sd15", "--size", 100], "a multiple of 64"),
        (["sd15", "--steps", 0], "steps is 0"),
        (["sd15", "--batch", -1], "batch is -1"),
        (["llama", "--size", 512], "llama has no size"),
        ([trace_path("misaligned"), "--batch", 2], "batch is only for sd15"),
        (["sd15", "--device", DATA / "apple_stable_diffusion.json"], "is not a device profile"),
        (["sd15", "--calibrate"], "--calibrate takes only"),
    ],
)
def test_bad_arguments(command, arguments, message):
    assert message in command.error("simulate", *arguments)


def test_a_reader_that_leaves_early():
    arguments = [sys.executable, "-m", "ridgeline", "simulate", "sdxl", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"{\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.webgpu
def test_calibration_on_webgpu(command, monkeypatch, tmp_path, webgpu):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    profile = command.json("simulate", "--calibrate", "--device", "webgpu")["profile"]
    got = command.json("simulate", "sd15", "--device", "local")["device"]
    assert (got["card"], got["flops_per_second"]) == (profile["card"], profile["flops_per_second"])


def test_calibration_adds_a_profile_and_replaces_none(command, monkeypatch, tmp_path, device):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    first = command.json("simulate", "--calibrate", "--device", device)
    monkeypatch.setattr(floor, "measured_ceilings", lambda *_: floor.OPTIMISTIC)
    assert "--device local-2" in command("simulate", "--calibrate", "--device", "cpu").out
    got = command.json("simulate", "sd15", "--device", "local")["device"]
    assert (got["source"], got["flops_per_second"]) == ("measured", first["profile"]["flops_per_second"])


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_module(place):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 64, 3, 2, 1), torch.nn.BatchNorm2d(64)
            self.qkv = torch.nn.Linear(64, 192)

        def forward(self, images):
            rows = self.norm(self.conv(images)).flatten(2).mT.contiguous()
            heads = self.qkv(rows).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).cumsum(-1)

    model = Model().to(place, torch.float16)
    got = rl.simulate(
        model, torch.ones(4, 3, 32, 32, device=place, dtype=torch.float16), kernels="theoretical"
    )
    flops = {op["class"]: op["flops"] for op in got["ops"]}
    assert flops["conv_3x3"] == 2 * 1024 * 64 * 27
    assert flops["other_gemm"] == 2 * 1024 * 192 * 64
    assert flops["self_attention_gemm"] == 4 * 8 * 32 * 256 * 257 / 2
    assert {"transpose", "normalization"} <= flops.keys()
    assert got["not_modelled"] == ["aten::cumsum"]
    assert place == "meta" or not (model.norm.num_batches_tracked.any() or model.norm.running_mean.any())


def test_windows_and_margins_move_their_input_and_their_result():
    torch = pytest.importorskip("torch")
    layers = torch.nn
    for layer, shape in [
        (layers.Unfold(3, dilation=2, padding=1, stride=2), (4, 8, 17, 20)),
        (layers.Fold((16, 12), 2, stride=2), (4, 32, 48)),
        (layers.AdaptiveAvgPool2d((3, 5)), (4, 8, 17, 20)),
        (layers.ReflectionPad2d((1, 2, 3, 4)), (4, 8, 17, 20)),
        (layers.GLU(), (4, 8, 20)),
    ]:
        x = torch.zeros(shape)
        assert [op["bytes"] for op in rl.simulate(layer, x)["ops"]] == [x.nbytes + layer(x).nbytes], layer


def test_pytorch_s_own_layers_and_functions_that_read_their_data():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.TransformerEncoderLayer(64, 2, batch_first=True).eval(), torch.ones(2, 10, 64)
    got = rl.simulate(layer, x)
    assert (got["not_modelled"], got["classes"]["self_attention_gemm"] > 0) == ([], True)
    assert (
        rl.simulate(lambda x: layer(x) if x.sum() > 0 else x, x)["classes"]["other_gemm"]
        == got["classes"]["other_gemm"]
    )
    with pytest.raises(TypeError, match="must be a name, a path or a module"):
        rl.simulate(3)
