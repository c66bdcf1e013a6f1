"""The names and keywords that vLLM and SGLang use beyond DeepGEMM 2.6.1, called as they call them."""

import inspect

import pytest

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("ridgeline.compat.deep_gemm")

GROUPS, M, N, K = 3, 130, 128, 256


@pytest.fixture
def integers(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape).float().to(device)


def pair(values, rows):
    """Returns the values as FP8 data, with scales of 1/2 for blocks of `rows` x 128."""
    shape = (*values.shape[:-2], -(-values.shape[-2] // rows), values.shape[-1] // 128)
    return (2 * values).to(torch.float8_e4m3fn), values.new_full(shape, 0.5)


def test_masked_gemm_sets_the_signals_that_deep_ep_waits_for(integers):
    x, weight, sizes = integers(GROUPS, M, K), integers(GROUPS, N, K), [130, 0, 64]
    d, masked_m = x.new_zeros(GROUPS, M, N), x.new_tensor(sizes, dtype=torch.int32)
    signal = masked_m.new_zeros(GROUPS * 3 + 1)
    arguments = pair(x, 1), pair(weight, 128), d, masked_m, 64
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked(*arguments, signal=signal) is None
    assert not signal.any()
    d.zero_()
    block_m, threshold = deep_gemm.fp8_m_grouped_gemm_nt_masked(
        *arguments, enable_overlap=True, max_block_n=160, signal=signal
    )
    assert block_m == 64
    assert threshold > 0
    assert signal.tolist() == [threshold * done for done in (1, 1, 1, 0, 0, 0, 1, 0, 0, 0)]
    for group, size in enumerate(sizes):
        assert torch.equal(d[group, :size], x[group, :size] @ weight[group].T)


@pytest.mark.parametrize(
    ("signal", "error", "message"),
    [
        (None, TypeError, "signal is of type NoneType"),
        (torch.zeros(9), TypeError, "must be int32"),
        (torch.zeros(8, dtype=torch.int32), ValueError, "has 8 elements, but needs 9"),
        (torch.zeros(9, dtype=torch.int32, device="meta"), ValueError, "must be on cpu"),
    ],
)
def test_a_bad_signal_raises_before_the_gemm(signal, error, message):
    a, b, d = (
        pair(torch.ones(GROUPS, M, K), 1),
        pair(torch.ones(GROUPS, N, K), 128),
        torch.zeros(GROUPS, M, N),
    )
    with pytest.raises(error, match=message):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(
            a, b, d, torch.full((GROUPS,), M), M, enable_overlap=True, signal=signal
        )
    assert not d.any()


def test_sglang_s_warm_up_runs_no_gemm(integers):
    x, weight, d = integers(1, M, K), integers(1, N, K), integers(1, M, N).zero_()
    a, b, masked_m = pair(x, 1), pair(weight, 128), x.new_tensor([M], dtype=torch.int32)
    dense = pair(x[0], 1), pair(weight[0], 128), d[0]
    signal, squares = masked_m.new_zeros(3), x.new_zeros(M)
    mode = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    try:
        assert (mode, deep_gemm.get_compile_mode()) == (0, 1)
        deep_gemm.fp8_gemm_nt(*dense)
        deep_gemm.fp8_gemm_nt(*dense, recipe=(1, 128, 128))
        deep_gemm.bf16_gemm_nt(x[0].bfloat16(), weight[0].bfloat16(), d[0])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(dense[0], b, d[0], masked_m.new_zeros(M))
        deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, masked_m, M, enable_overlap=True, signal=signal)
        deep_gemm.m_grouped_bf16_gemm_nt_masked(
            x.bfloat16(), weight.bfloat16(), d, masked_m=masked_m, expected_m=1
        )
        deep_gemm.tf32_hc_prenorm_gemm(x[0].bfloat16(), weight[0], d[0], squares)
    finally:
        deep_gemm.set_compile_mode(mode)
    assert not any(result.any() for result in (d, signal, squares))
    deep_gemm.fp8_gemm_nt(*dense)
    assert torch.equal(d, x @ weight.mT)


def test_deterministic_algorithms_are_batch_invariance():
    assert deep_gemm.get_deterministic_algorithms()
    deep_gemm.set_batch_invariant(False)
    seen = deep_gemm.get_deterministic_algorithms()
    deep_gemm.use_deterministic_algorithms(True)
    assert (seen, deep_gemm.get_batch_invariant()) == (False, True)


@pytest.mark.parametrize(
    ("num_splits", "sizes"),
    [(None, [320]), (1, [320]), (3, [128, 128, 64]), (5, [64] * 5), (7, [64] * 5 + [0, 0])],
)
@pytest.mark.parametrize("m", [0, 1, 70])
def test_prenorm_gemm(integers, m, num_splits, sizes):
    x, weight = integers(m, 320), integers(24, 320) * 1.001953125
    a, leading = x.bfloat16(), () if num_splits is None else (num_splits,)
    d, squares = x.new_full((*leading, m, 24), torch.nan), x.new_full((*leading, m), torch.nan)
    deep_gemm.tf32_hc_prenorm_gemm(a, weight, d, squares, num_splits)
    parts = list(zip(x.double().split(sizes, 1), weight.double().split(sizes, 1), strict=True))
    assert torch.equal(d.double(), torch.stack([left @ right.T for left, right in parts]).view(d.shape))
    assert torch.equal(
        squares.double(), torch.stack([left.square().sum(1) for left, _ in parts]).view(squares.shape)
    )
    assert torch.equal(a.float(), x)


@pytest.mark.parametrize(
    ("k", "b_columns", "splits", "message"),
    [(96, 96, 2, "a multiple of 64"), (128, 64, 2, "b has shape"), (128, 128, 3, r"must be \[3, 4, 8\]")],
)
def test_prenorm_gemm_checks_shapes(k, b_columns, splits, message):
    a, b = torch.ones(4, k).bfloat16(), torch.ones(8, b_columns)
    with pytest.raises(ValueError, match=message):
        deep_gemm.tf32_hc_prenorm_gemm(a, b, torch.zeros(2, 4, 8), torch.zeros(2, 4), splits)


def test_vllm_s_einsum(integers):
    x, weight, d = integers(5, GROUPS, K), integers(GROUPS, N, K), integers(5, GROUPS, N)
    arguments, recipe = ("bhr,hdr->bhd", pair(x, 1), pair(weight, 128)), (1, 128, 128)
    deep_gemm.fp8_einsum(*arguments, d, recipe=recipe, use_128x4_sfd_layout=False)
    assert torch.equal(d, torch.einsum("bhr,hdr->bhd", x, weight))
    for result, layout in (((d.to(torch.float8_e4m3fn), d.int()), False), (d, True)):
        with pytest.raises(NotImplementedError, match=r"an FP8 result .* is not covered by ridgeline"):
            deep_gemm.fp8_einsum(*arguments, result, recipe=recipe, use_128x4_sfd_layout=layout)


def test_vllm_s_layout_calls():
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(4096, 8) == 128
    pack, arguments = (
        deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
        (torch.ones(4, 2), torch.tensor([512]), [512], 128),
    )
    assert pack(*arguments).tolist() == [[0x7F7F7F7F] * 2]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in dir(deep_gemm)
        if ("_gemm_" in name or name.endswith("einsum")) and name[0] != "_" and "skip" not in name
    ],
)
def test_an_epilogue_is_refused(name):
    function = getattr(deep_gemm, name)
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    arguments = ["bhr,hdr->bhd" if p.name == "expr" else None for p in required]
    with pytest.raises(NotImplementedError, match="epilogue is not covered by ridgeline"):
        function(*arguments, epilogue=object())


@pytest.mark.parametrize(
    "name",
    [
        "fp8_mega_moe",
        "mega_moe_pre_dispatch_sm90",
        "mega_mhc",
        "localize",
        "get_bf16_mega_gate_config",
        "fp8_fp4_sparse_mqa_logits",
    ],
)
def test_probes_for_uncovered_kernels_find_nothing(name):
    with pytest.raises(AttributeError, match=f"{name} is not covered by ridgeline"):
        getattr(deep_gemm, name)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (deep_gemm, "requantize_fp8_weights_for_sm90_mega_moe"),
        (deep_gemm.mega, "SymmBuffer"),
        (deep_gemm.utils.math, "transform_ue4m3_sf_into_required_layout"),
    ],
)
def test_imported_names_raise_when_called(module, name):
    function = getattr(module, name)
    with pytest.raises(NotImplementedError, match=f"{name} is not covered by ridgeline"):
        function()
