"""Nothing is free, and a trace's own times stand beside the predictions."""

import pytest

import ridgeline as rl
from harness.tools import Program

torch = pytest.importorskip("torch")


def meta(*shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("layer", "shape", "products"),
    [
        (torch.nn.Conv3d(96, 96, 3), (1, 96, 6, 482, 834), 96 * 4 * 480 * 832 * 96 * 27),
        (torch.nn.Conv3d(16, 64, (1, 2, 2), (1, 2, 2)), (2, 16, 5, 8, 8), 2 * 64 * 5 * 4 * 4 * 16 * 4),
        (torch.nn.ConvTranspose2d(32, 16, 4, 2, 1), (2, 32, 10, 10), 2 * 32 * 100 * 16 * 16),
    ],
)
@pytest.mark.parametrize("kernels", ["vendor", "inductor", "ridgeline"])
def test_every_convolution_has_its_arithmetic(layer, shape, products, kernels):
    got = rl.simulate(layer.to("meta", torch.bfloat16), meta(*shape), kernels=kernels)
    assert (got["ops"][0]["flops"], got["not_modelled"]) == (2 * products, [])
    assert got["ops"][0]["us"] > 2 * products / 809e6 / 1.5


@pytest.mark.parametrize("kernels", ["vendor", "ridgeline", "theoretical"])
def test_an_operation_with_no_rule_moves_its_arrays(kernels):
    x = meta(8192, 8192)
    got = rl.simulate(lambda x: x.cumsum(0) @ x, x, kernels=kernels)
    scan, product = got["ops"]
    assert (scan["class"], scan["source"], scan["bytes"], product["source"]) == (
        None,
        "shapes",
        2 * x.nbytes,
        "model",
    )
    assert scan["us"] > 2 * x.nbytes / 3.19e6
    assert got["estimated_share"] == pytest.approx(scan["us"] / 1000 / got["total_ms"])


def test_indexing_moves_only_what_it_reaches():
    table, rows = meta(10**6, 512), torch.zeros(8, dtype=torch.long, device="meta")
    for function in (lambda: table[rows], lambda: table.index_copy_(0, rows, meta(8, 512))):
        assert 2 * 8 * 1024 <= rl.simulate(function)["ops"][-1]["bytes"] < 4 * 8 * 1024


@pytest.fixture
def slow_trace(tmp_path):
    program = Program()
    program.gemm(microseconds=600)
    program.call("custom::scan", [[4096, 4096]], 200)
    return program.save(tmp_path / "trace")


def test_a_trace_lends_its_time_to_what_has_no_rule(command, slow_trace):
    got = rl.simulate(slow_trace, steps=2)
    assert (got["ops"][1]["us"], got["ops"][1]["source"]) == (pytest.approx(200), "measured")
    assert got["estimated_share"] == pytest.approx(0.4 / got["total_ms"])
    assert (got["measured"]["device"], got["measured"]["total_ms"]) == ("h100", pytest.approx(1.6))
    assert 400 < rl.simulate(slow_trace, device="a100")["ops"][1]["us"] < 800
    text = command("simulate", slow_trace).out
    for phrase in (
        "measured on h100",
        "of the total rests on estimates",
        "custom::scan",
        "add --from-measured",
    ):
        assert phrase in " ".join(text.split())


def test_a_what_if_from_the_measured_times(command, slow_trace):
    assert rl.simulate(slow_trace, from_measured=True)["total_ms"] == pytest.approx(0.8)
    here, there = (rl.simulate(slow_trace, device=device)["ops"][0]["us"] for device in ("h100", "a100"))
    scaled = command.json("simulate", slow_trace, "--device", "a100", "--from-measured")
    assert scaled["ops"][0]["us"] == pytest.approx(600 * there / here)
    assert "needs a trace" in command.error("simulate", "sd15", "--from-measured")


def test_a_trace_of_the_cpu_keeps_what_has_no_rule(tmp_path):
    x = torch.ones(1024, 1024)
    with torch.profiler.profile(record_shapes=True) as profiler:
        torch.nn.functional.linear(x.cumsum(0).view(4, 256, -1).transpose(0, 0), x)
    profiler.export_chrome_trace(str(tmp_path / "trace"))
    assert [op["name"] for op in rl.simulate(tmp_path / "trace")["ops"]] == ["aten::cumsum", "aten::mm"]


def own_calls(x, weight, images, filters, heads, experts, ids):
    rl.linear(x, rl.prepare(weight, "linear") if x.is_cpu else weight, activation="swiglu")
    rl.matmul(x, weight.T)
    rl.mlp(x, weight, None, weight.T, None)
    rl.conv2d(images, filters, padding=1, stride=2)
    rl.conv3d(images[:, :, None], filters[:, :, None], padding=(0, (2, 0), 1))
    rl.attention(heads, heads, heads)
    rl.moe(x, experts, experts[:, :, :32], ids, ids.float())


OWN_PRODUCTS = {
    "linear": 6 * 128 * 64,
    "matmul": 6 * 128 * 64,
    "mlp": 2 * 6 * 128 * 64,
    "conv2d": 16 * 25 * 8 * 9,
    "conv3d": 16 * 100 * 8 * 9,
    "attention": 2 * 2 * 9 * 9 * 64,
    "moe": 6 * 2 * 3 * 32 * 64,
}


@pytest.mark.parametrize("source", ["module", "profile"])
def test_ridgeline_s_own_calls(tmp_path, source):
    shapes = [(6, 64), (128, 64), (1, 8, 10, 10), (16, 8, 3, 3), (2, 9, 64), (2, 64, 64)]
    inputs = [*map(torch.ones, shapes), torch.tensor([[0, 1]] * 6)]
    if source == "module":
        got = rl.simulate(own_calls, *(each.to("meta") for each in inputs))
    else:
        own_calls(*inputs)
        with torch.profiler.profile(record_shapes=True) as profiler:
            own_calls(*inputs)
        profiler.export_chrome_trace(str(tmp_path / "trace"))
        got = rl.simulate(tmp_path / "trace")
    products = {op["name"].removeprefix("ridgeline::"): op["flops"] / 2 for op in got["ops"] if op["flops"]}
    assert products == OWN_PRODUCTS


def test_numbers_and_names_as_people_write_them(command, tmp_path):
    for name, size in (("whole", "4608"), ("float", "4608.0"), ("half", "4608.5")):
        (tmp_path / name).write_text(f'{{"suite": "linear", "m": {size}, "n": 64, "k": 64}}')
    usual, typed = (
        command.json("simulate", tmp_path / "whole"),
        command.json("simulate", tmp_path / "float", "--device", "H100"),
    )
    assert (typed["ops"], typed["device"]) == (usual["ops"], usual["device"])
    assert "$.m" in command.error("simulate", tmp_path / "half")
    with pytest.raises(ValueError, match="only a module takes inputs, such as kernel"):
        rl.simulate("sd15", kernel="vendor")


def two_layers(inputs, hidden, outputs, between=(), dtype=torch.bfloat16):
    layers = torch.nn.Linear(inputs, hidden), *between, torch.nn.Linear(hidden, outputs)
    x = meta(1 << 20, inputs).to(dtype)
    return [
        op["us"]
        for op in rl.simulate(torch.nn.Sequential(*layers).to("meta", dtype), x, kernels="ridgeline")["ops"]
    ]


def test_two_bare_layers_cost_as_much_as_one():
    weights, layer = two_layers(512, 2048, 512)
    alone = torch.nn.Linear(512, 512).to("meta", torch.bfloat16)
    assert layer == rl.simulate(alone, meta(1 << 20, 512), kernels="ridgeline")["ops"][0]["us"]
    assert 0 < weights < layer / 50
    assert min(two_layers(512, 2048, 512, dtype=torch.float16)) > 2 * layer


def test_only_a_narrow_mlp_is_one_kernel():
    assert [time > 0 for time in two_layers(256, 768, 256, [torch.nn.ReLU()])] == [True, False, False]
    assert [time > 0 for time in two_layers(512, 768, 512, [torch.nn.ReLU()])] == [True, False, True]


def test_layers_that_share_an_input_stay_apart():
    x, q, k = meta(1 << 16, 256), meta(256, 256), meta(64, 256)
    both = rl.simulate(lambda: (x @ q.T, x @ k.T), kernels="ridgeline")["total_ms"]
    assert both == pytest.approx(
        sum(rl.simulate(torch.mm, x, w.T, kernels="ridgeline")["total_ms"] for w in (q, k))
    )


def predicted(tmp_path, name, shapes, kernel, values=(), **card):
    program = Program(**card)
    program.call(name, shapes, 100, values, kernel)
    return rl.simulate(program.save(tmp_path / "trace"), device="h100")["total_ms"]


def test_a_softmax_over_long_rows_takes_the_kernel_that_its_trace_names(tmp_path):
    """An older PyTorch took 5.77 ms for it, on an H100 of other people's."""
    older, newer = (
        predicted(tmp_path, "aten::_softmax", [[8, 12, 3137, 3137]], kernel, (-1, False))
        for kernel in ("cunn_SoftMaxForward<8, c10::BFloat16>", "cunn_SoftMaxForwardReg<c10::BFloat16>")
    )
    assert older == pytest.approx(5.77, rel=0.15)
    assert newer < older


def test_a_gemm_kernel_for_ampere_is_slow_only_on_hopper(tmp_path):
    shapes, kernel = [[800, 768], [768, 768]], "cutlass_80_tensorop_bf16_s16816gemm"
    usual = predicted(tmp_path, "aten::mm", shapes, "nvjet")
    assert predicted(tmp_path, "aten::mm", shapes, kernel) > 1.3 * usual
    assert predicted(tmp_path, "aten::mm", shapes, kernel, card="NVIDIA A100-SXM4-80GB") == usual


def test_frames_of_causal_padding_cost_us_nothing():
    weight = meta(192, 192, 3, 3, 3)

    def total(frames):
        padding = (1, 1, 1, 1, 3 - frames, 0)
        return rl.simulate(
            lambda x: torch.conv3d(torch.nn.functional.pad(x, padding), weight),
            meta(1, 192, frames, 240, 416),
            kernels="ridgeline",
        )["total_ms"]

    assert total(1) < total(3) / 2


@pytest.mark.parametrize(("mode", "is_folded"), [("nearest", True), ("bilinear", False)])
def test_a_convolution_doubles_its_input_itself(mode, is_folded):
    layers = torch.nn.Sequential(
        torch.nn.Upsample(scale_factor=2, mode=mode), torch.nn.Conv2d(128, 128, 3, 1, 1)
    )
    got = rl.simulate(layers.to("meta", torch.bfloat16), meta(2, 128, 128, 128), kernels="ridgeline")
    assert (got["classes"]["conv_3x3"] == pytest.approx(got["total_ms"])) == is_folded


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_run_shows_the_idle_experts_and_changes_nothing(device):
    """On a GPU the experts alone cause the real run."""
    x, weights = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((64, 32), (8, 32, 16)))
    cache = torch.zeros(2, 64, 16, dtype=torch.bfloat16, device=device)

    def experts(x, ends):
        if device == "cuda" or x.sum() > 0:
            cache[1].copy_(torch._grouped_mm(x.mul_(2), weights, ends))
            torch.add(cache[1], 1, out=cache[0])

    def bytes_read(*ends):
        ops = rl.simulate(experts, x, torch.tensor(ends, dtype=torch.int32, device=device))["ops"]
        return next(op["bytes"] for op in ops if op["name"] == "aten::_grouped_mm")

    assert bytes_read(*range(8, 65, 8)) - bytes_read(0, 0, 16, 16, 16, 64, 64, 64) == weights[:6].nbytes
    assert x.eq(1).all()
    assert not cache.any()


def test_the_passes_around_experts_become_a_gather_and_a_sum():
    def experts(x, router, up, down):
        weights, ids = (x @ router).softmax(-1).topk(4)
        ids, order = ids.flatten().sort()
        ends = ids[:16].int()
        gate, value = torch._grouped_mm(x[order // 4], up, ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * value, down, ends)
        return (results[order] * weights.view(-1, 1)).view(-1, 4, 1024).sum(1)

    inputs = meta(4096, 1024), meta(1024, 16), meta(16, 1024, 1024), meta(16, 512, 1024)
    launched = [op["name"] for op in rl.simulate(experts, *inputs, kernels="ridgeline")["ops"] if op["us"]]
    assert launched == [f"aten::{name}" for name in ("mm", "index", "_grouped_mm", "_grouped_mm", "sum")]


def test_a_padding_costs_nothing_as_one_operator_or_as_a_fill_and_a_copy():
    def by_copying(x):
        padded = x.new_empty(1, 64, 3, 66, 66).fill_(0)
        padded[:, :, 2:, 1:-1, 1:-1].copy_(x)
        return padded

    def simulated(pad, shape=(1, 64, 1, 64, 64)):
        weight = meta(64, 64, 3, 3, 3)
        return rl.simulate(lambda x: torch.conv3d(pad(x), weight), meta(*shape), kernels="ridgeline")[
            "total_ms"
        ]

    padded = simulated(lambda x: torch.nn.functional.pad(x, (1, 1, 1, 1, 2, 0)))
    assert simulated(by_copying) == padded < simulated(lambda x: x, (1, 64, 3, 66, 66))


@pytest.mark.gpu
def test_experts_behind_a_cache_that_the_function_holds_are_loaded_evenly():
    x, weights = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((64, 32), (8, 32, 16)))
    cache = [torch.tensor([0, 0, 16, 16, 16, 64, 64, 64], dtype=torch.int32, device="cuda")]

    def experts(x):
        cache.append(cache[-1] + 0)
        return torch._grouped_mm(x, weights, cache[-1])

    (gemm,) = (op for op in rl.simulate(experts, x)["ops"] if op["name"] == "aten::_grouped_mm")
    assert gemm["bytes"] == x.nbytes + weights.nbytes + x.nbytes // 2
