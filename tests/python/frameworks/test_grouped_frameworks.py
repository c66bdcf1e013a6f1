"""grouped_linear and moe with quantising steps, under the frameworks' machinery, and at scale."""

import numpy as np
import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def layer(device, tokens=40, dtype=torch.bfloat16):
    """The positional arguments of moe."""
    shapes = ((tokens, 256), (4, 320, 256), (4, 256, 160))
    x, first, second = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    weights, ids = torch.rand(tokens, 4, device=device).topk(2)
    return x, first / 16, second / 16, ids, weights


def groups(device, bounds=(0, 3, 3, 30, 40)):
    """Those of grouped_linear."""
    x, weight, *_ = layer(device, bounds[-1])
    return x, weight, torch.tensor(bounds, device=device)


def assert_same_bytes(got, expected):
    assert torch.equal(got.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(got.scales, expected.scales)


def test_grouped_linear_quantises_as_quantize_does(device):
    x, weight, offsets = groups(device)
    got = rl.grouped_linear(x, weight, offsets, quantize_input="fp8_e4m3", out_format="fp8_e4m3")
    unrounded = rl.grouped_linear(rl.quantize(x, "fp8_e4m3"), weight, offsets, out_dtype="float32")
    assert_same_bytes(got, rl.quantize(unrounded, "fp8_e4m3"))


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["fp8_e4m3", "mxfp4", "nvfp4"])
def test_moe_quantises_its_input_and_hidden_layer(device, format):
    x, first, second, *_ = layer(device)
    offsets = torch.tensor([0, 3, 3, 30, 35], device=device)
    ids = torch.tensor([0] * 3 + [2] * 27 + [3] * 5 + [-1] * 5, device=device)[:, None]
    weights = torch.ones(40, 1, device=device)
    hidden = rl.grouped_linear(
        x, first, offsets, activation="swiglu", quantize_input=format, out_dtype="float32"
    )
    expected = rl.grouped_linear(hidden, second, offsets, quantize_input=format, out_dtype="bfloat16")
    for tokens in (x, rl.quantize(x, format)):
        assert torch.equal(rl.moe(tokens, first, second, ids, weights, quantize_input=format), expected)


def test_a_token_s_bits_do_not_depend_on_the_others(device):
    x, first, second, ids, weights = layer(device, 300)
    with rl.options(batch_invariant=True):
        whole = rl.moe(x, first, second, ids, weights)
        assert torch.equal(rl.moe(x[7:8], first, second, ids[7:8], weights[7:8]), whole[7:8])


def test_out_may_be_the_residual(device):
    arguments = layer(device)
    residual = torch.randn_like(arguments[0])
    expected = rl.moe(*arguments, residual=residual)
    assert torch.equal(rl.moe(*arguments, residual=residual, out=residual), expected)
    with pytest.raises(ValueError, match="moe: out overlaps x"):
        rl.moe(*arguments, out=arguments[0])


def test_prepared_weights(device):
    x, first, second, ids, weights = layer(device)
    slow = [weight.mT.contiguous().mT for weight in (first, second)]
    assert torch.equal(
        rl.moe(x, *(rl.prepare(weight, rl.moe) for weight in slow), ids, weights),
        rl.moe(x, first, second, ids, weights),
    )
    with pytest.raises(ValueError, match=r"must be \[groups, N, K\]"):
        rl.prepare(first[0], "grouped_linear")


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(device, dynamic):
    def both(x, first, second, ids, weights, offsets):
        return rl.grouped_linear(rl.moe(x, first, second, ids, weights), first, offsets, activation="swiglu")

    compiled = torch.compile(both, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (40, 17):
        x, first, second, ids, weights = layer(device, tokens)
        offsets = torch.tensor([0, 1, 9, 9, tokens], device=device)
        arguments = (x, rl.quantize(first, "mxfp4"), second, ids, weights, offsets)
        assert torch.equal(compiled(*arguments), both(*arguments))


def test_autocast_casts_the_operands(device):
    x, first, second, ids, weights = layer(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got = rl.moe(x, first, second, ids, weights)
    assert torch.equal(got, rl.moe(x.bfloat16(), first.bfloat16(), second.bfloat16(), ids, weights))


def test_gradients_are_refused():
    x, weight, offsets = groups("cpu")
    with pytest.raises(RuntimeError, match="grouped_linear: this operation has no gradient"):
        rl.grouped_linear(x, weight.requires_grad_(), offsets).sum().backward()


def test_under_jax_jit():
    jax = pytest.importorskip("jax")
    arguments = [array.numpy() for array in layer("cpu", dtype=torch.float32)]
    with jax.default_device(jax.devices("cpu")[0]):
        assert np.array_equal(jax.jit(rl.moe)(*arguments), rl.moe(*arguments))


@pytest.mark.gpu
def test_offsets_on_another_device():
    x, weight, offsets = groups("cuda")
    with pytest.raises(ValueError, match="offsets is on cpu, but must be on cuda:0"):
        rl.grouped_linear(x, weight, offsets.cpu())
    assert rl.grouped_linear(x, weight, offsets).isfinite().all()


@pytest.mark.gpu
def test_a_graph_replays_with_new_routing():
    x, first, second, ids, weights = layer("cuda", 128)
    offsets = torch.tensor([0, 128, 128], device="cuda")

    def both():
        return rl.grouped_linear(x, first[:2], offsets), rl.moe(x, first, second, ids, weights)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both()
    for boundary in (0, 1, 128):
        offsets[1] = boundary
        ids.random_(-1, 4)
        graph.replay()
        assert all(map(torch.equal, results, both()))


@pytest.mark.gpu
@pytest.mark.parametrize("quantize_input", [None, "fp8_e4m3"])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 128), (3, 8), (300, 8)])
def test_kernels_that_overlap_never_see_an_earlier_routing(tokens, experts, quantize_input):
    x = torch.randn(tokens, 256, dtype=torch.bfloat16, device="cuda")
    matrices = [torch.randn(experts, *shape, device="cuda").bfloat16() for shape in ((1024, 256), (256, 512))]
    if quantize_input:
        matrices = [rl.quantize(matrix, "fp8_e4m3", block=(128, 128)) for matrix in matrices]
    routings = torch.randint(-1, experts, (200, tokens, 4), device="cuda")
    weights = torch.rand(tokens, 4, device="cuda")

    def call(ids):
        return rl.moe(x, *matrices, ids, weights, quantize_input=quantize_input)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call(ids) for ids in routings]
    graph.replay()
    for result, ids in zip(results, routings, strict=True):
        assert torch.equal(result, call(ids))


@pytest.mark.gpu
def test_large_groups_mixed_with_small_ones():
    sizes = [700, 0, 3, *[70] * 13]
    x, weight = integers("cuda", sum(sizes), 1024), integers("cuda", len(sizes), 4096, 1024)
    offsets = torch.tensor([0, *sizes], device="cuda").cumsum(0)
    expected = torch.cat(
        [rows.float() @ matrix.float().T for rows, matrix in zip(x.split(sizes), weight, strict=True)]
    )
    assert torch.equal(rl.grouped_linear(x, weight, offsets, out_dtype="float32"), expected)


@pytest.mark.gpu
def test_a_thousand_repeats_give_the_same_bits():
    arguments = layer("cuda")
    results = torch.stack([rl.moe(*arguments, quantize_input="fp8_e4m3") for _ in range(1000)])
    assert (results == results[0]).all()


def integers(device, *shape):
    return torch.randint(-3, 4, shape).to(device, torch.bfloat16)


def test_result_past_2_to_the_31(device):
    rows = 524_416
    x, weight = integers(device, rows, 8), integers(device, 2, 4096, 8)
    out = rl.grouped_linear(x, weight, torch.tensor([0, rows - 100, rows], device=device))
    for group, part in ((0, slice(0, 100)), (0, slice(-200, -100)), (1, slice(-100, None))):
        assert torch.equal(out[part].float(), x[part].float() @ weight[group].float().T)


def test_weight_past_2_to_the_31(device):
    data = torch.empty(75, 4096, 7168, dtype=torch.float8_e4m3fn, device=device)
    x, last = integers(device, 3, 7168), integers(device, 4096, 7168)
    data[-1] = last
    weight = rl.Quantized(data, torch.ones(75, 32, 56, device=device), "fp8_e4m3")
    out = rl.grouped_linear(x, weight, torch.tensor([0] * 75 + [3], device=device), out_dtype="float32")
    assert torch.equal(out, x.float() @ last.float().T)
