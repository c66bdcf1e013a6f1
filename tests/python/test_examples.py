import os
import re
import runpy

import pytest

import ridgeline as rl
from harness.process import ROOT, python, run_python

# A machine with no network can name a folder that holds the model.
MODEL = os.environ.get("RIDGELINE_TEST_MODEL", "sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_pretrained_transformer_matches_pytorch(device, dtype):
    pytest.importorskip("transformers")
    finished = python(
        ROOT / "examples/sentence_embeddings.py", "--model", MODEL, "--device", device, "--dtype", dtype
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "37 linear layers in ridgeline" in finished.stdout
    assert re.search(r"We walked along the ridge.*\n  0\.\d+  At dusk the hikers", finished.stdout)


def test_quantized_checkpoint(device):
    pytest.importorskip("compressed_tensors")
    finished = python(ROOT / "examples/quantized_checkpoint.py", "--device", device)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "210 quantised layers" in finished.stdout


def test_a_checkpoint_that_is_not_quantised(tmp_path):
    pytest.importorskip("transformers").LlamaConfig().save_pretrained(tmp_path)
    finished = python(ROOT / "examples/quantized_checkpoint.py", tmp_path)
    assert finished.returncode == 2
    assert "has no quantization_config" in finished.stderr


def test_chat(device):
    pytest.importorskip("transformers")
    finished = python(
        ROOT / "examples/chat.py",
        "What is the capital of France?",
        "And of Italy?",
        "--device",
        device,
        "--tokens",
        "12",
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search("Paris.*Rome", finished.stdout, re.DOTALL)
    assert "own loop" not in finished.stderr


def test_monte_carlo(device):
    finished = python(ROOT / "examples/monte_carlo.py", "--device", device)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Black-Scholes: 8.0214" in finished.stdout


def test_ring_attention(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    finished = python(*launcher, ROOT / "examples/ring_attention.py", "--tokens", "70")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "210 tokens in 3 processes" in finished.stdout


def save_small_pipeline(folder):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    words = ["<|startoftext|>", "<|endoftext|>", *(letter + end for letter in "adr" for end in ("", "</w>"))]
    text = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,)),
        transformers.CLIPTextModel(text),
        transformers.CLIPTokenizer(
            vocab={word: index for index, word in enumerate(words)}, merges=[], model_max_length=16
        ),
        diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            block_out_channels=(64,),
            layers_per_block=1,
            cross_attention_dim=32,
        ),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def test_diffusers_pipeline(device, tmp_path):
    save_small_pipeline(tmp_path)
    picture = tmp_path / "picture.png"
    finished = python(
        ROOT / "examples/diffusion.py",
        *("--model", tmp_path, "--device", device, "--steps", "3", "--output", picture),
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert float(re.search(r"mean difference: (\S+)", finished.stdout)[1]) < 1
    assert re.search(r"conv2d +ridgeline", finished.stdout)
    assert "Not fused" not in finished.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.name)
def test_python_in_the_docs_runs(page):
    pytest.importorskip("torch")
    run_python(python_of(page))


def test_the_readme_s_chart_is_current():
    chart = (ROOT / "docs/speed.svg").read_text()
    rows = runpy.run_path(str(ROOT / "tools/chart.py"))["summary"]()
    assert re.findall(r">(\d\.\d\d)<", chart)[-len(rows) :] == [f"{mean:.2f}" for _, mean, _ in rows]


def test_every_function_has_an_example():
    examples = "\n".join(map(python_of, PAGES))
    names = [*rl.__all__, *(f"random.{name}" for name in rl.random.__all__)]
    assert [name for name in names if name.islower() and f"rl.{name}" not in examples] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
