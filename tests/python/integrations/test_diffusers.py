"""Tiny pipelines of diffusers draw the same pictures after `accelerate`."""

import pytest
import torch

import ridgeline as rl
from harness.compiled import calls_in, dtype_on
from harness.pipelines import PIPELINES, build
from ridgeline._compile import costs
from ridgeline._integrations.fp8_linear import Fp8Linear
from ridgeline._integrations.quantized_layers import QuantizedLinear


@pytest.fixture(autouse=True)
def without_inductor(request, monkeypatch):
    """Inductor takes seconds for each graph, so only the slow tests use it."""
    torch.compiler.reset()
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(costs, "is_worth_fusing", lambda graph: False)


def error(got, expected):
    return float((got - expected).norm() / (expected - expected.mean()).norm())


def assert_compiled(draw, *names):
    report = rl.compile_report(draw)
    assert set(names) <= set(calls_in(report))
    assert not any("could not" in operation.reason for operation in report.operations)


@pytest.mark.parametrize("name", PIPELINES)
def test_draws_the_same_picture(name):
    pipeline, draw = build(name)
    expected = draw()
    assert rl.accelerate(pipeline) is pipeline
    assert error(draw(), expected) < 1e-4
    assert_compiled(draw, "CONV3D" if name in ("wan", "qwen-image") else "CONV2D", "LAYER_NORM")


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "fp8_e4m3"])
@pytest.mark.parametrize("name", PIPELINES)
def test_on_a_gpu(name, quantize):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    pipeline, draw = build(name, "cuda", torch.float16)
    expected = draw()
    rl.accelerate(pipeline, quantize=quantize)
    for _ in range(3):
        assert error(draw(), expected) < (0.1 if quantize else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_changing_resolution(name):
    pipeline, draw = build(name)
    sizes = [(32, 32), (48, 32), (64, 48)]
    expected = [draw(*size) for size in sizes]
    rl.accelerate(pipeline)
    for size, picture in zip(sizes, expected, strict=True):
        assert error(draw(*size), picture) < 1e-4
    assert_compiled(lambda: draw(64, 48), "ATTENTION")


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_fp8_takes_the_blocks_and_leaves_the_first_and_last_layers(name):
    pipeline, draw = build(name)
    expected = draw()
    rl.accelerate(pipeline, quantize="fp8_e4m3")
    taken = [name for name, layer in pipeline.transformer.named_modules() if isinstance(layer, Fp8Linear)]
    assert taken
    assert all("blocks." in name and "norm" not in name for name in taken)
    assert 1e-4 < error(draw(), expected) < 0.1
    assert_compiled(draw, "QUANTIZE", "LAYER_NORM", "LINEAR")
    for change in (pipeline.transformer.fuse_lora, pipeline.transformer.unfuse_lora):
        with pytest.raises(RuntimeError, match="cannot fuse or unfuse"):
            change()


@pytest.mark.parametrize("joins", [False, True])
@torch.no_grad()
def test_an_fp8_layer_quantises_the_input_of_the_next(device, joins, monkeypatch):
    monkeypatch.undo()  # The estimates that decide on Inductor must know the fused operator too.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    first, second = (
        torch.nn.Linear(*sizes, device=device, dtype=dtype)
        for sizes in ((128, 256), (384 if joins else 256, 64))
    )

    def function(x):
        hidden = torch.nn.functional.gelu(first(x), approximate="tanh")
        return second(torch.cat([x.sin(), hidden], -1) if joins else hidden)

    x = torch.randn(2, 300, 128, device=device, dtype=dtype)
    expected = function(x)
    for layer in (first, second):
        Fp8Linear.convert(layer)
    ours = torch.compile(function, backend="ridgeline", fullgraph=True)
    assert error(ours(x), expected) < 1.1 * error(function(x), expected) < 0.08
    formats, linear = [], rl.linear
    monkeypatch.setattr(
        rl,
        "linear",
        lambda *given, **named: (formats.append(named.get("out_format")), linear(*given, **named))[1],
    )
    rl.compile_report(ours, x)
    assert formats[-2:] == ["fp8_e4m3", None]


def test_a_cast_leaves_fp8_weights_as_they_are():
    layer = torch.nn.Linear(32, 16)
    Fp8Linear.convert(layer)
    before = [layer.codes.clone(), layer.weight_scale.clone()]
    layer.half()
    assert all(map(torch.equal, before, (layer.codes, layer.weight_scale)))
    assert layer.weight.dtype == torch.float16


def adapted(**settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, **settings)
    return peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(128, 32)))[0]


def quantize_base(layer, kind):
    if kind == "fp8":
        Fp8Linear.convert(layer.base_layer)
    else:
        weight = rl.quantize(layer.base_layer.weight.detach(), "int8")
        layer.base_layer = QuantizedLinear(weight, layer.base_layer.bias, torch.float32)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_into_quantised_weights_raises_and_changes_nothing(kind, safe_merge):
    layer, x = adapted(), torch.randn(4, 128)
    quantize_base(layer, kind)
    before = layer(x)
    with pytest.raises(RuntimeError, match="weight cannot be changed"):
        layer.merge(safe_merge=safe_merge)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.T[0].zero_(),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", weight * 2),
        lambda weight: torch.mul(weight, 2, out=weight),
        torch.nn.init.normal_,
    ],
)
def test_a_write_to_a_quantised_weight_raises(write):
    layer = torch.nn.Linear(32, 16)
    Fp8Linear.convert(layer)
    with pytest.raises(RuntimeError, match="weight cannot be changed"):
        write(layer.weight)


def test_dora_reads_the_values_of_fp8_weights():
    layer, x = adapted(use_dora=True), torch.randn(4, 128)
    expected = layer(x)
    quantize_base(layer, "fp8")
    for call in (layer, torch.compile(layer, backend="ridgeline")):
        assert error(call(x).detach(), expected.detach()) < 0.06


@pytest.mark.parametrize("quantize", [None, "fp8_e4m3"])
def test_a_lora_can_be_added_scaled_and_removed(quantize):
    peft = pytest.importorskip("peft")
    pictures = []
    for accelerates in (False, True):
        pipeline, draw = build("flux")
        if accelerates:
            rl.accelerate(pipeline, quantize=quantize)
        own = [draw()]
        torch.manual_seed(2)
        pipeline.transformer.add_adapter(
            peft.LoraConfig(r=4, lora_alpha=16, target_modules=["to_v", "proj_mlp"], init_lora_weights=False)
        )
        own.append(draw())
        pipeline.transformer.set_adapters("default", -1.0)
        own.append(draw())
        pipeline.unload_lora_weights()
        pictures.append([*own, draw()])
    change = error(pictures[0][1], pictures[0][0])
    for expected, got in zip(*pictures, strict=True):
        assert error(got, expected) < (change / 3 if quantize else 1e-4)


@pytest.mark.parametrize("offloads_first", [False, True])
@pytest.mark.parametrize("kind", ["model", "sequential", "group"])
def test_offloading_before_or_after(device, kind, offloads_first):
    if (kind, device) == ("sequential", "cpu"):
        pytest.skip("diffusers cannot offload layer by layer to the device that it runs on")
    pipeline, draw = build("flux", device, dtype_on(device))
    expected = draw()

    def offload():
        if kind == "group":
            pipeline.transformer.enable_group_offload(torch.device(device), num_blocks_per_group=1)
        else:
            getattr(pipeline, f"enable_{kind}_cpu_offload")(device=device)

    steps = [lambda: rl.accelerate(pipeline), offload]
    for step in reversed(steps) if offloads_first else steps:
        step()
    for _ in range(3):
        assert error(draw(), expected) < (1e-4 if device == "cpu" else 0.01)
