"""Whole models through the `torch.compile` back end."""

import pytest

import ridgeline as rl
from ridgeline._cli.bench import models, networks
from ridgeline._cli.bench.libraries import TorchLibrary

torch = pytest.importorskip("torch")

from harness.compiled import calls_in, compiled, dtype_on  # noqa: E402

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.slow]


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_pretrained_resnet(freeze):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    ours, images = compiled(model, freeze=freeze), torch.randn(1, 3, 96, 96)
    torch.testing.assert_close(ours(images).logits, model(images).logits, rtol=1e-3, atol=1e-3)
    calls = calls_in(rl.compile_report(ours, images))
    assert (calls["CONV2D"], calls.get("batch_norm", 0)) == (53, 0)


@torch.no_grad()
def test_a_pretrained_transformer():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["On the morning after the storm"], return_tensors="pt"
    )
    ours = compiled(model)
    torch.testing.assert_close(ours(**batch).logits, model(**batch).logits, rtol=1e-4, atol=1e-3)
    calls = calls_in(rl.compile_report(ours, **batch))
    assert (calls["ATTENTION"], calls["LAYER_NORM"], "tanh" in calls) == (6, 13, False)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_small_unet(device, freeze):
    pytest.importorskip("diffusers")
    dtype = dtype_on(device)
    model = networks.build("tiny", device, dtype)
    inputs = networks.inputs_of(
        "tiny", TorchLibrary(torch, f"{device}:0", 0), str(dtype).removeprefix("torch.")
    )
    ours = compiled(model, freeze=freeze)
    results = [models.step("tiny", ours, **inputs) for _ in range(3)]
    assert models.error_ratios("tiny", model, inputs, results[-1])[0] <= 2
    report = rl.compile_report(models.step, "tiny", ours, **inputs)
    assert report.not_replayed == ()
    assert not {"add", "gelu", "linear", "conv2d", "interpolate", "contiguous", "reshape"} & set(
        calls_in(report)
    )
    # Only the time embedding's concatenations are left.
    assert calls_in(report)["cat"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_stable_diffusion_s_error_and_memory(name):
    pytest.importorskip("diffusers")
    model = networks.build(name, "cuda", torch.float16)
    inputs = networks.inputs_of(name, TorchLibrary(torch, "cuda:0", 0), "float16")

    def peak_of(runner):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        results = [models.step(name, runner, **inputs) for _ in range(3)]
        return torch.cuda.max_memory_allocated(), results[-1]

    theirs, _ = peak_of(model)
    ours, result = peak_of(compiled(model))
    assert ours <= 1.3 * theirs
    assert models.error_ratios(name, model, inputs, result)[0] <= 2
