"""DeepGEMM's grouped GEMMs and contractions, on small integers, so that every result is exact."""

import pytest

import ridgeline as rl
from harness.backends import emulated
from harness.operands import forcing

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("ridgeline.compat.deep_gemm")

pytestmark = pytest.mark.emulated

N, K = 136, 384
NAN = float("nan")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def sample(device):
    torch.manual_seed(0)

    def operand(kind, *shape, block=(1, 128)):
        """Returns the argument for DeepGEMM, and its dequantised values."""
        values = torch.randint(-3, 4, shape).float()
        if kind == "bf16":
            return values.to(device, torch.bfloat16), values
        data = values.to(torch.float8_e4m3fn)
        if kind == "fp4":
            codes = torch.randint(16, shape)
            data, values = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().view(torch.int8), E2M1[codes]
        scales = 2.0 ** torch.randint(
            -1, 2, (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
        )
        spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        return (data.to(device), scales.to(device)), values * spread[..., : shape[-2], : shape[-1]]

    return operand


def each_part(function, argument):
    return tuple(map(function, argument)) if isinstance(argument, tuple) else function(argument)


def poison(argument, rows):
    each_part(
        lambda part: part.copy_(part.float().masked_fill(rows.to(part.device)[..., None], NAN)), argument
    )


def operands(sample, kind, a_shape, groups):
    a, real_a = sample("bf16" if kind == "bf16" else "fp8", *a_shape, K)
    b, real_b = sample(kind, groups, N, K, block=(1, 32) if kind == "fp4" else (128, 128))
    return a, b, real_a, real_b, {"recipe_a": (1, 128), "recipe_b": (1, 32)} if kind == "fp4" else {}


def function(kind, suffix):
    return getattr(deep_gemm, f"m_grouped_{'fp8_fp4' if kind == 'fp4' else kind}_gemm_{suffix}")


@pytest.fixture(params=[128, 32])
def alignment(request):
    deep_gemm.set_mk_alignment_for_contiguous_layout(request.param)
    yield request.param
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.mark.sanitize
@pytest.mark.parametrize("psum", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
def test_contiguous(device, sample, alignment, kind, layout, psum):
    ids, ends = [], []
    for group, rows in enumerate((130, 0, 1, 128, 70)):
        ids += [-1] * (-len(ids) % alignment) + [group] * rows
        ends.append(len(ids))
    ids = torch.tensor([*ids, -1, -1])
    a, b, real_a, real_b, recipes = operands(sample, kind, ids.shape, len(ends))
    poison(a, ids < 0)
    if layout == "nn":
        b = each_part(lambda part: part.mT, b)
    d = torch.full((len(ids), N), NAN, device=device)
    groups = (torch.tensor(ends) if psum else ids).to(device, torch.int32)
    function(kind, f"{layout}_contiguous")(a, b, d, groups, use_psum_layout=psum, **recipes)
    for group, weight in enumerate(real_b):
        assert torch.equal(d.cpu()[ids == group], real_a[ids == group] @ weight.T)


@pytest.mark.parametrize("used", [0, 5])
def test_blocks_of_padding_are_left_alone(device, sample, used):
    a, b, real_a, real_b, _ = operands(sample, "fp8", (128 + 10240,), 2)
    ids = torch.tensor([1] * used + [-1] * (len(real_a) - used), dtype=torch.int32, device=device)
    d = torch.full((len(ids), N), NAN, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids)
    assert torch.equal(d[:used].cpu(), real_a[:used] @ real_b[1].T)
    assert d[128 if used else 0 :].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("capacity", [8, 16, 32, 65])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
def test_masked(device, sample, kind, capacity):
    sizes = torch.tensor([capacity, 0, 1, capacity - 1])
    a, b, real_a, real_b, recipes = operands(sample, kind, (4, capacity), 4)
    unused = torch.arange(capacity) >= sizes[:, None]
    poison(a, unused)
    if kind == "fp8":
        a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    d = torch.full((4, capacity, N), 7.0, dtype=torch.bfloat16, device=device)
    function(kind, "nt_masked")(a, b, d, sizes.to(device, torch.int32), capacity, **recipes)
    assert torch.equal(d.cpu(), (real_a @ real_b.mT).masked_fill(unused[..., None], 7).bfloat16())


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("splits", [2, 3])
@pytest.mark.parametrize(("kind", "tile"), [("bf16", "wgmma 64x64"), ("fp8", "scaled 128x128")])
def test_a_split_k_meets_more_rows_than_expected(hopper, device, sample, monkeypatch, kind, tile, splits):
    if (device == "cpu") != emulated():
        pytest.skip("only the GPU and its emulator have this kernel")
    monkeypatch.setattr(deep_gemm._settings.settings, "batch_invariant", False)
    sizes = torch.tensor([590, 130])
    a, b, real_a, real_b, _ = operands(sample, kind, (2, 600), 2)
    d = torch.full((2, 600, N), 7.0, dtype=torch.bfloat16, device=device)
    with rl.options(num_sms=6 * splits), forcing(f"grouped {tile} split-k {splits} banded"):
        function(kind, "nt_masked")(a, b, d, sizes.to(d.device, torch.int32), 1)
    unused = torch.arange(600) >= sizes[:, None]
    assert torch.equal(d.cpu(), (real_a @ real_b.mT).masked_fill(unused[..., None], 7).bfloat16())


@pytest.mark.parametrize(
    ("groups", "psum", "message"),
    [
        ([0] * 100 + [1] * 100, False, "group 1 has row 100, but must start at a multiple of 128"),
        ([2] * 200, False, r"ids\[0\] is 2, but must be from -1 to 1"),
        ([100, 201], True, r"ends\[1\] is 201, but must be from 100 to 200"),
        ([0, 1], False, r"groups has shape \[2\], but must be \[200\]"),
    ],
)
def test_bad_groups_raise_on_the_cpu(groups, psum, message):
    d = torch.full((200, 8), NAN)
    with pytest.raises(ValueError, match=message):
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
            torch.ones(200, 8), torch.ones(2, 8, 8), d, torch.tensor(groups), use_psum_layout=psum
        )
    assert d.isnan().all()


@pytest.mark.parametrize("name", ["bf16_gemm_tn", "fp8_gemm_tn", "fp8_gemm_nt"])
def test_k_grouped(device, sample, name):
    ks = [256, 0, 128]
    (a, real_a), (b, real_b) = (sample(name[:-8], sum(ks), size, block=(128, 1)) for size in (24, N))
    if name.endswith("nt"):
        a, b = (
            (torch.cat([part.T.flatten() for part in data.split(ks)]), scales.T) for data, scales in (a, b)
        )
    c = torch.randint(9, (3, 24, N)).float()
    d = c.to(device, copy=True)
    gemm = getattr(deep_gemm, f"k_grouped_{name}_contiguous")
    gemm(a, b, d, ks, torch.tensor(ks, device=device), d)
    expected = c + torch.stack([x.T @ y for x, y in zip(real_a.split(ks), real_b.split(ks), strict=True)])
    assert torch.equal(d.cpu(), expected)
    with pytest.raises(ValueError, match="has shape"):
        gemm(a, b, d, [256, 128, 128], None, d)
    assert torch.equal(d.cpu(), expected)


def test_k_grouped_scales_start_a_word_for_each_group():
    scales = 2.0 ** torch.arange(6.0)[:, None].expand(6, 4)
    packed = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
        scales, torch.zeros(3), [640, 0, 128], 128, 128
    )
    assert packed.T.contiguous().view(torch.uint8)[0].tolist() == [
        127,
        128,
        129,
        130,
        131,
        0,
        0,
        0,
        132,
        0,
        0,
        0,
    ]


SIZES = {"b": 130, "h": 3, "r": 256, "d": 128, "m": 8, "n": 16, "k": 8}


@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr", "bmk,bnk->mn"])
def test_einsum(device, sample, expression):
    shapes = ([SIZES[axis] for axis in axes] for axes in expression.replace("->", ",").split(","))
    (a, real_a), (b, real_b), (c, real_c) = (sample("bf16", *shape) for shape in shapes)
    d = c.float()
    deep_gemm.einsum(expression, a, b, d, d)
    assert torch.equal(d.cpu(), real_c + torch.einsum(expression, real_a, real_b))


@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr"])
def test_fp8_einsum(device, sample, expression):
    a_shape, b_shape, d_shape = (
        [SIZES[axis] for axis in axes] for axes in expression.replace("->", ",").split(",")
    )

    def scaled_along_first_axis(rows, heads, columns):
        pair, real = sample("fp8", rows, heads * columns, block=(128, 1))
        return each_part(lambda part: part.view(-1, heads, columns), pair), real.view(rows, heads, columns)

    if expression.endswith("hdr"):
        recipe, (a, real_a), (b, real_b) = (
            (1, 1, 128),
            *(scaled_along_first_axis(*shape) for shape in (a_shape, b_shape)),
        )
    else:
        recipe, (a, real_a), (b, real_b) = (
            (1, 128, 128),
            sample("fp8", *a_shape),
            sample("fp8", *b_shape, block=(128, 128)),
        )
    d = torch.full(d_shape, NAN, device=device)
    deep_gemm.fp8_einsum(expression, a, b, d, recipe=recipe)
    assert torch.equal(d.cpu(), torch.einsum(expression, real_a, real_b))
