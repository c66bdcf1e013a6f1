"""DeepGEMM's casts and scale layouts."""

import os

import pytest

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("ridgeline.compat.deep_gemm")


def sample(*shape):
    """The rows' magnitudes range from far below DeepGEMM's smallest amax to far above it."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (x * torch.logspace(-7, 3, shape[-2])[:, None]).bfloat16()


def expected_fp8(block, use_ue8m0):
    scale = block.float().abs().max().clamp(min=1e-4) / 448
    if use_ue8m0:
        scale = scale.double().log2().ceil().exp2().float()
    return (block.float() * (1 / scale)).to(torch.float8_e4m3fn).float(), scale


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(("cast", "block"), [("token", (1, 32)), ("channel", (32, 1)), ("block", (32, 32))])
def test_fp8_casts(cast, block, use_ue8m0):
    x = sample(96, 70)
    data, scales = getattr(deep_gemm, f"per_{cast}_cast_to_fp8")(x, use_ue8m0, gran_k=32)
    assert (data.dtype, scales.shape) == (torch.float8_e4m3fn, (96 // block[0], -(-70 // block[1])))
    for row, column in torch.ones_like(scales).nonzero().tolist():
        where = tuple(slice(i * size, (i + 1) * size) for i, size in zip((row, column), block, strict=True))
        values, scale = expected_fp8(x[where], use_ue8m0)
        assert scales[row, column] == scale
        assert torch.equal(data[where].float(), values)


def test_cast_over_custom_axes():
    x = sample(3, 5, 4)
    data, scales = deep_gemm.per_custom_dims_cast_to_fp8(x, (2, 0), False)
    assert (scales.shape, data.is_contiguous()) == ((3, 4), True)
    for first, last in torch.ones_like(scales).nonzero().tolist():
        values, scale = expected_fp8(x[first, :, last], False)
        assert scales[first, last] == scale
        assert torch.equal(data[first, :, last].float(), values)
    assert deep_gemm.per_custom_dims_cast_to_fp8(x, (), True)[1] == expected_fp8(x, True)[1]


def test_fp4_ties_go_down_and_zero_has_no_sign(device):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1, -0.76]], device=device)
    data, scales = deep_gemm.per_token_cast_to_fp4(x, True)
    assert (data.dtype, scales.tolist()) == (torch.int8, [[1]])
    assert data.view(torch.uint8).tolist() == [[0x10, 0x32, 0x54, 0x76, 0xA0]]
    assert deep_gemm.cast_back_from_fp4(data, scales).tolist() == [[0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -1]]


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_packed_scales_are_the_same_scales_filled_up_with_ones(format):
    cast, x = getattr(deep_gemm, f"per_token_cast_to_{format}"), sample(7, 150)
    (data, scales), (same, words) = cast(x, True, 32), cast(x, True, 32, use_packed_ue8m0=True)
    assert torch.equal(data.view(torch.uint8), same.view(torch.uint8))
    filled = torch.cat([scales, torch.ones(7, 3)], 1)
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(words), filled)
    assert torch.equal(deep_gemm.pack_ue8m0_to_int(filled), words)


def test_powers_of_two():
    rounded = deep_gemm.ceil_to_ue8m0(torch.tensor([1, -1.001, 0, torch.inf]))
    assert rounded.tolist() == [1, 2, 2.0**-126, 2.0**127]
    assert deep_gemm.pack_ue8m0_to_int(rounded).view(torch.uint8).tolist() == [127, 128, 1, 254]


@pytest.mark.parametrize("packed", [False, True])
def test_cast_back_from_fp8(packed):
    x = torch.randint(-8, 9, (7, 150)) * 2.0 ** torch.arange(7)[:, None]
    data, scales = deep_gemm.per_token_cast_to_fp8(x, True, 32, packed)
    assert torch.equal(deep_gemm.cast_back_from_fp8(data, scales, 32, packed), x)


@pytest.mark.parametrize("condition", [False, True])
def test_decorators_of_deep_gemm_s_tests(monkeypatch, condition):
    monkeypatch.setenv("DG_EXAMPLE", "set")
    calls, variables = [], []
    deep_gemm.testing.test_filter(lambda: condition)(calls.append)(1)
    deep_gemm.testing.ignore_env("DG_EXAMPLE", lambda: condition)(
        lambda: variables.append(os.getenv("DG_EXAMPLE"))
    )()
    assert (calls, variables) == (([1], [None]) if condition else ([], ["set"]))
    assert os.environ["DG_EXAMPLE"] == "set"


def test_transposed_fp4():
    data = torch.randint(-128, 128, (6, 5), dtype=torch.int8)
    values = deep_gemm.cast_back_from_fp4(data, torch.ones(6, 1))
    transposed = deep_gemm.transpose_packed_fp4(data)
    assert torch.equal(deep_gemm.cast_back_from_fp4(transposed, torch.ones(10, 1)), values.T)


@pytest.mark.parametrize("groups", [(), (2,)])
def test_scale_layouts(groups):
    scales, count = deep_gemm.ceil_to_ue8m0(torch.randn(*groups, 9, 5)), groups[0] if groups else None
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert torch.equal(aligned, scales)
    assert aligned.stride() == (60, 1, 12)[-scales.ndim :]
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned

    words = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(aligned)
    assert words.stride() == (24, 1, 12)[-scales.ndim :]
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(words), torch.nn.functional.pad(scales, (0, 3)))

    transform = deep_gemm.transform_sf_into_required_layout
    assert transform(scales, 9, 600, (1, 128, 128), count, is_sfa=True).stride() == aligned.stride()
    assert transform(scales, 1100, 600, (1, 128, 128), count, is_sfa=False) is scales
    assert transform(words, 9, 160, (1, 32), count) is words


def test_comparisons():
    x = torch.tensor([3.0, 4.0])
    assert [deep_gemm.testing.calc_diff(x, y) for y in (x, 0 * x, -x)] == [0, 1, 2]
    assert deep_gemm.testing.calc_diff(0 * x, 0 * x) == 0
    assert deep_gemm.testing.count_bytes(x, None, (x.half(), [x])) == 20


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("per_token_cast_to_fp8", (torch.ones(4), False), "needs 2 axes"),
        ("per_token_cast_to_fp8", (torch.ones(4, 4), False, 128, True), "needs use_ue8m0"),
        ("per_block_cast_to_fp8", (torch.ones(4, 4), False, 0), "gran_k is 0"),
        ("per_custom_dims_cast_to_fp8", (torch.ones(4, 4), (2,), False), "from 0 to 1"),
        ("per_token_cast_to_fp4", (torch.ones(4, 3), False), "even number"),
        ("pack_ue8m0_to_int", (torch.full((4,), 3.0),), "powers of two"),
        ("pack_ue8m0_to_int", (torch.ones(3),), "multiple of 4"),
        ("get_mn_major_tma_aligned_tensor", (torch.ones(4, 4).half(),), "must be float32"),
        ("transform_sf_into_required_layout", (torch.ones(4, 4), 4, 128, (1, 128)), r"must be \[4, 1\]"),
        ("transform_sf_into_required_layout", (torch.ones(4, 1), 4, 128, (1, 1, 128)), "without is_sfa"),
    ],
)
def test_bad_input(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*{message}"):
        getattr(deep_gemm, name)(*arguments)


def test_bitwise_equality_tells_zeros_apart_and_takes_nan_for_itself():
    x = torch.tensor([[0.0, torch.nan], [1.0, 2.0]])
    deep_gemm.testing.assert_bitwise_equal(x.T, x.T.contiguous())
    with pytest.raises(AssertionError, match="zeros: 1 bytes differ"):
        deep_gemm.testing.assert_bitwise_equal(x[0, 0], -x[0, 0], "zeros")
    with pytest.raises(AssertionError, match=r"is not torch\.int32"):
        deep_gemm.testing.assert_bitwise_equal(x, x.view(torch.int32))
