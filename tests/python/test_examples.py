import os
import re

import pytest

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


def test_quantized_checkpoint_sample(device):
    pytest.importorskip("safetensors.torch")
    finished = python(ROOT / "examples/quantized_checkpoint.py", "--device", device)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "fp8_e4m3 [576, 1024]" in finished.stdout
    assert "mxfp4 [4, 320, 2880]" in finished.stdout


def test_quantized_checkpoint_that_ridgeline_did_not_write(tmp_path):
    torch, save_file = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch").save_file
    example, path = ROOT / "examples/quantized_checkpoint.py", tmp_path / "model.safetensors"
    tensors = {
        "q.weight": torch.randn(200, 300).to(torch.float8_e4m3fn),
        "q.weight_scale_inv": torch.rand(2, 3).bfloat16(),
        "up_blocks": torch.randint(256, (2, 24, 3, 16), dtype=torch.uint8),
        "up_scales": torch.randint(118, 130, (2, 24, 3), dtype=torch.uint8),
    }
    save_file(tensors, path)
    finished = python(example, path, "--device", "cpu")
    assert (finished.returncode, finished.stdout.count("relative error")) == (0, 2), finished.stderr

    save_file({"q.weight": torch.ones(2, 2)}, path)
    finished = python(example, path, "--device", "cpu")
    assert finished.returncode == 2
    assert "holds no block-scaled FP8 or MXFP4 weight" in finished.stderr


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/operations.md",
        "docs/quantization.md",
        "docs/deep_gemm.md",
        "docs/experts.md",
        "docs/hpc.md",
        "docs/attention.md",
        "docs/convolution.md",
    ],
)
def test_python_in_the_docs_runs(page):
    pytest.importorskip("torch")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    run_python("\n".join(blocks))
