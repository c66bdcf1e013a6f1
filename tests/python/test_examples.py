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


@pytest.mark.parametrize(
    "page", ["README.md", "docs/operations.md", "docs/quantization.md", "docs/deep_gemm.md"]
)
def test_python_in_the_docs_runs(page):
    pytest.importorskip("torch")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    run_python("\n".join(blocks))
