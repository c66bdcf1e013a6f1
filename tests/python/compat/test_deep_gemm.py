"""DeepGEMM's GEMMs and settings, and the import that stands in for it."""

import json

import pytest

import ridgeline as rl
from harness.process import run_python
from ridgeline._cli.main import main

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("ridgeline.compat.deep_gemm")

LAYOUTS = ["nt", "nn", "tn", "tt"]
M, N, K = 6, 200, 320


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_batch_invariant(True)


def integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape).float().to(device)


def fp8(rows, block=(1, 128), device="cpu"):
    """Returns a (data, scales) pair and its dequantised values, with which every GEMM is exact in fp32."""
    values = integers(rows, K, device=device)
    scales = 2 ** integers(-(-rows // block[0]), -(-K // block[1]), device=device)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :K]
    return (values.to(torch.float8_e4m3fn), scales), (values * spread).double()


def fp4(rows, packed=False, device="cpu"):
    pair = deep_gemm.per_token_cast_to_fp4(integers(rows, K, device=device), True, 32, packed)
    return pair, deep_gemm.cast_back_from_fp4(*pair, 32, packed).double()


def arranged(layout, a, b, transpose):
    return transpose(a) if layout[0] == "t" else a, transpose(b) if layout[1] == "n" else b


def viewed(pair):
    return tuple(part.T for part in pair)


def stored(pair):
    return tuple(part.T.contiguous() for part in pair)


def unwritten(*shape, dtype=torch.float32, device="cpu"):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_on_views_and_on_transposed_storage(device, layout):
    (a, x), (b, weight) = fp8(M, device=device), fp8(N, (128, 128), device)
    for transpose in (viewed, stored):
        d = unwritten(M, N, dtype=torch.bfloat16, device=device)
        assert getattr(deep_gemm, f"fp8_gemm_{layout}")(*arranged(layout, a, b, transpose), d) is None
        assert torch.equal(d, (x @ weight.T).bfloat16())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("a_block", "b_block", "recipes"),
    [
        ((1, 128), (1, 128), {"recipe": (1, 1, 128)}),
        ((1, 128), (128, 128), {"recipe": [1, 128, 128], "compiled_dims": "k", "disable_ue8m0_cast": True}),
        ((1, 32), (128, 128), {"recipe_a": (1, 32), "recipe_b": (128, 128)}),
    ],
)
def test_recipes_and_accumulation(layout, a_block, b_block, recipes):
    (a, x), (b, weight), c = fp8(M, a_block), fp8(N, b_block), integers(M, N)
    gemm, d = getattr(deep_gemm, f"fp8_gemm_{layout}"), unwritten(M, N)
    gemm(*arranged(layout, a, b, viewed), d, c, **recipes)
    assert torch.equal(d.double(), x @ weight.T + c)
    gemm(*arranged(layout, a, b, viewed), d, c=d, **recipes)
    assert torch.equal(d.double(), 2 * x @ weight.T + c)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_scales_need_no_recipe(layout):
    (a, x), (b, weight), d = fp8(M), fp8(N), unwritten(M, N)
    a, b = ((data, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)) for data, sf in (a, b))
    getattr(deep_gemm, f"fp8_gemm_{layout}")(*arranged(layout, a, b, viewed), d)
    assert torch.equal(d.double(), x @ weight.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pairs_along_k", [False, True])
def test_fp4_weights(layout, packed, pairs_along_k):
    (a, x), (b, weight), d = fp8(M), fp4(N, packed), unwritten(M, N)
    if not pairs_along_k:
        b = deep_gemm.transpose_packed_fp4(b[0]).T, b[1]
    gemm = getattr(deep_gemm, f"fp8_fp4_gemm_{layout}")
    gemm(*arranged(layout, a, b, viewed), d, recipe_a=(1, 128), recipe_b=(1, 32))
    assert torch.equal(d.double(), x @ weight.T)


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_fp4_with_square_blocks(layout):
    (a, x), ((data, _), _), d = fp8(M), fp4(N), unwritten(M, N)
    scales = 2 ** integers(2, 3)
    getattr(deep_gemm, f"fp8_fp4_gemm_{layout}")(*arranged(layout, a, (data, scales), viewed), d)
    weight = deep_gemm.cast_back_from_fp4(data, scales.repeat_interleave(128, 0)[:N])
    assert torch.equal(d.double(), x @ weight.double().T)


@pytest.mark.parametrize("family", ["bf16_gemm", "cublaslt_gemm"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_gemms(family, layout):
    x, weight, d = integers(M, K), integers(N, K), unwritten(M, N)
    a, b = arranged(layout, x.bfloat16(), weight.bfloat16(), lambda matrix: matrix.T.contiguous())
    gemm = getattr(deep_gemm, f"{family}_{layout}")
    gemm(a, b, d)
    gemm(a, b, d, d)
    assert torch.equal(d, 2 * x @ weight.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("b_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_cublaslt_takes_plain_fp8(device, layout, b_dtype):
    x, weight = integers(M, K, device=device), integers(N, K, device=device)
    a, b = arranged(
        layout, x.to(torch.float8_e4m3fn), weight.to(b_dtype), lambda matrix: matrix.T.contiguous()
    )
    gemm, d = getattr(deep_gemm, f"cublaslt_gemm_{layout}"), unwritten(M, N, device=device)
    gemm(a, b, d)
    gemm(a, b, d, c=d)
    assert torch.equal(d, 2 * x @ weight.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["fp8_gemm", "bf16_gemm"])
def test_alpha_scales_the_matmul_and_not_c(device, family, layout):
    (a, x), (b, weight) = fp8(M, device=device), fp8(N, (128, 128), device)
    operands = (
        arranged(layout, a, b, viewed)
        if family == "fp8_gemm"
        else arranged(layout, x.bfloat16(), weight.bfloat16(), torch.t)
    )
    gemm, c, d = (
        getattr(deep_gemm, f"{family}_{layout}"),
        integers(M, N, device=device),
        unwritten(M, N, device=device),
    )
    gemm(*operands, d, alpha=-0.5)
    assert torch.equal(d.double(), -0.5 * x @ weight.T)
    gemm(*operands, d, d, alpha=2)
    assert torch.equal(d.double(), 1.5 * x @ weight.T)
    gemm(*operands, d, c, alpha=0.0)
    assert torch.equal(d, c)


def test_a_k_of_zero_gives_zeros_or_c():
    a, b = (deep_gemm.per_token_cast_to_fp8(torch.ones(rows, 0), False) for rows in (M, N))
    c, d = integers(M, N), unwritten(M, N)
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 1, 128))
    assert not d.any()
    deep_gemm.fp8_gemm_nt(a, b, d, c, recipe=(1, 1, 128))
    assert torch.equal(d, c)


def check_skip_head_mid(head_splits, rows, device):
    left, mid, right = head_splits
    (a, x), (b, weight) = fp8(M, device=device), fp8(3 * (left + right), (rows, 128), device)
    d = torch.full((M, 3 * sum(head_splits)), 7.0, device=device)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, head_splits, recipe=(1, rows, 128))
    first, gap, second = d.view(M, 3, -1).split([left, mid, right], -1)
    assert torch.equal(torch.cat([first, second], -1).flatten(1).double(), x @ weight.T)
    assert (gap == 7).all()


def test_skip_head_mid(device):
    check_skip_head_mid((128, 64, 128), 128, device)


@pytest.mark.parametrize("head_splits", [(128, 0, 256), (64, 8, 64), (40, 3, 7), (0, 5, 128), (128, 5, 0)])
@pytest.mark.parametrize("rows", [1, 128])
def test_skip_head_mid_with_any_splits(head_splits, rows):
    check_skip_head_mid(head_splits, rows, "cpu")


def test_compiled(device):
    (a, x), (b, weight), d = fp8(M, device=device), fp8(N, (128, 128), device), unwritten(M, N, device=device)
    torch.compile(lambda: deep_gemm.fp8_gemm_nn(a, viewed(b), d), fullgraph=True, backend="aot_eager")()
    assert torch.equal(d.double(), x @ weight.T)


def test_compiled_with_alpha_and_plain_fp8(device):
    x, weight, d = (
        integers(M, K, device=device),
        integers(N, K, device=device),
        unwritten(M, N, device=device),
    )
    a, b = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    torch.compile(
        lambda: deep_gemm.cublaslt_gemm_nt(a, b, d, alpha=0.5), fullgraph=True, backend="aot_eager"
    )()
    assert torch.equal(d, 0.5 * x @ weight.T)


def test_rows_do_not_depend_on_the_batch(device):
    data, scales = deep_gemm.per_token_cast_to_fp8(torch.randn(150, 4096, device=device), False)
    b = deep_gemm.per_block_cast_to_fp8(torch.randn(128, 4096, device=device), False)
    whole, alone = unwritten(150, 128, device=device), unwritten(1, 128, device=device)
    deep_gemm.fp8_gemm_nt((data, scales), b, whole)
    deep_gemm.fp8_gemm_nt((data[:1], scales[:1]), b, alone)
    assert torch.equal(alone, whole[:1])


@pytest.mark.parametrize("scaled", [False, True])
def test_settings_reach_the_extension(monkeypatch, scaled):
    seen = []
    for module, entry in ((deep_gemm._launch, "try_direct"), (deep_gemm._products, "try_torch_guessing")):
        monkeypatch.setattr(module, entry, lambda *call: seen.append(call[-1][:4]))
    gemm = deep_gemm.fp8_gemm_nt if scaled else deep_gemm.bf16_gemm_nt
    operands = (fp8(M)[0], fp8(N, (128, 128))[0]) if scaled else (integers(M, K), integers(N, K))
    arguments = (*operands, unwritten(M, N))
    everything = deep_gemm.get_num_sms()
    gemm(*arguments)
    deep_gemm.set_num_sms(3)
    deep_gemm.set_batch_invariant(False)
    assert (deep_gemm.get_num_sms(), deep_gemm.get_batch_invariant()) == (3, False)
    with rl.options(num_sms=9, num_threads=1):
        gemm(*arguments)
        deep_gemm.set_num_sms(0)
        gemm(*arguments)
    assert seen == [(True, False, 0, 0), (False, False, 3, 1), (False, False, 9, 1)]
    assert deep_gemm.get_num_sms() == everything > 0


@pytest.mark.parametrize(
    ("name", "initial", "other"),
    [("pdl", False, True), ("tc_util", 100, 80), ("mk_alignment_for_contiguous_layout", 128, 64)],
)
def test_remembered_settings(name, initial, other):
    read, write = getattr(deep_gemm, f"get_{name}"), getattr(deep_gemm, f"set_{name}")
    assert read() == initial
    write(other)
    assert read() == other
    write(initial)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a[0], b, d), TypeError, "a must be a pair of tensors"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, (b[0], None), d), TypeError, "b must be a pair"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, None), TypeError, "d is None"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, (d, b[1]), d), TypeError, "b's data is float32"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d[1:]), ValueError, r"out has shape \[5, 200\]"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d.numpy()), TypeError, "out is a numpy array"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d, None, (1, 1, 128)), ValueError, r"b\.scales has"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d, None, (1, 128)), TypeError, "must be 3 integers"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d, None, (1, 0, 128)), ValueError, "in recipe is 0"),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d, recipe_a=(1, 128)), ValueError, "both recipe_a"),
        (lambda a, b, d: deep_gemm.bf16_gemm_nt(a, b, d), TypeError, "must be plain tensors"),
        (
            lambda a, b, d: deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (64, 0, 64)),
            ValueError,
            "whole heads",
        ),
        (
            lambda a, b, d: deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (50, 1, 50)),
            ValueError,
            r"\[6, 202\]",
        ),
        (lambda a, b, d: deep_gemm.fp8_gemm_nt(a, b, d, alpha="2"), TypeError, "alpha is of type str"),
        (lambda a, b, d: deep_gemm.set_compile_mode(2), ValueError, "from 0 to 1"),
        (lambda a, b, d: deep_gemm.set_num_sms(-1), ValueError, "num_sms is -1"),
        (lambda a, b, d: deep_gemm.set_tc_util(101), ValueError, "from 0 to 100"),
        (lambda a, b, d: deep_gemm.bf16_mega_gate(a, b), NotImplementedError, "gate is not covered"),
        (lambda a, b, d: deep_gemm.fp8_einsum("", a, b, d), ValueError, "expr is '', but must be one of"),
        (lambda a, b, d: deep_gemm.legacy, AttributeError, "legacy is not covered"),
    ],
)
def test_bad_input_raises_and_writes_nothing(call, error, message):
    d = unwritten(M, N)
    with pytest.raises(error, match=message):
        call(fp8(M)[0], fp8(N, (128, 128))[0], d)
    assert d.isnan().all()


def test_compat_path_serves_an_unchanged_import(capsys, monkeypatch):
    assert main(["info", "--compat-path"]) == 0
    folder = capsys.readouterr().out.strip()
    assert main(["info", "--compat-path", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"compat_path": folder}
    monkeypatch.setenv("PYTHONPATH", folder, prepend=":")
    script = """
from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from deep_gemm import fp8_gemm_nt, fp8_mqa_logits
from deep_gemm.mega import SymmBuffer
from deep_gemm.testing import calc_diff
import deep_gemm, importlib.util, ridgeline.compat.deep_gemm, torch
assert "ridgeline" not in getattr(importlib.util.find_spec("hpc"), "origin", "")
assert deep_gemm is ridgeline.compat.deep_gemm
assert get_mn_major_tma_aligned_tensor is deep_gemm.get_mn_major_tma_aligned_tensor
x, d = torch.ones(4, 256), torch.empty(4, 4, dtype=torch.bfloat16)
fp8_gemm_nt(deep_gemm.utils.per_token_cast_to_fp8(x, True), deep_gemm.per_block_cast_to_fp8(x, True), d)
print(d.unique().item(), calc_diff(d, x @ x.T))
"""
    assert run_python(script) == "256.0 0.0"
