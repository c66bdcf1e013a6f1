"""Every operation against its reference, on sampled shapes, strides and dtypes. The seed is fixed."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ridgeline as rl
from harness import attention, cases, conv, experts, grouped, mlp, norms, quantized, reference, streams
from harness.placement import LAYOUTS, Placed
from harness.quantized_cases import PAIRS, pair
from harness.quantizing import SCHEMES, check_quantize, varied
from harness.sums import check_sum
from harness.trial import Gemm, Trial
from ridgeline._ops.schema import DTYPES

pytestmark = pytest.mark.emulated

# Half of the arrays are dense, which is what the fast kernels take. PyTorch has no negative strides.
layouts = st.just("dense") | st.sampled_from(
    [name for name in (*LAYOUTS, "batch-inside") if name != "reversed"]
)
dtypes = st.sampled_from(DTYPES)
activations = st.sampled_from([None, *cases.PLAIN_ACTIVATIONS, *cases.GATES])
tile_sizes = st.sampled_from([64, 72, 128, 136, 264])
sizes = st.integers(0, 40) | tile_sizes
widths = st.integers(1, 40) | tile_sizes
# FP4 values come in pairs.
quantized_ks = st.integers(1, 20).map(lambda n: 32 * n) | st.integers(1, 150).map(lambda n: 2 * n)


def layouts_of(*names):
    return st.dictionaries(st.sampled_from(names), layouts)


def shapes(fewest_axes, last=widths):
    return st.tuples(st.lists(st.integers(1, 7), min_size=fewest_axes - 1, max_size=3), last).map(
        lambda parts: (*parts[0], parts[1])
    )


def sampled(count, **strategies):
    fixed = settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: fixed(given(**strategies)(test))


@st.composite
def gemms(draw):
    m, n, k = (draw(sizes) for _ in range(3))
    shared = {
        "dtype": draw(dtypes),
        "out_dtype": draw(st.none() | dtypes),
        "layouts": draw(layouts_of("a", "b", "bias", "addend", "out")),
    }
    batch = draw(st.lists(st.integers(1, 3), max_size=3))

    def broadcastable(shape):
        return tuple(draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :])

    addend = broadcastable((*batch, m, n))
    operation = draw(st.sampled_from(["linear", "linear", "addmm", "matmul"]))
    if operation == "matmul":
        return Gemm("matmul", (*broadcastable(batch), m, k), (*broadcastable(batch), k, n), **shared)
    if operation == "addmm":
        return Gemm(
            "addmm", (*batch, m, k), (*broadcastable(batch), k, n), addend=addend, alpha=2, beta=-1, **shared
        )
    activation = draw(activations)
    rows = 2 * n if reference.is_gated(activation) else n
    return Gemm(
        "linear",
        (*batch, m, k),
        (rows, k),
        bias=draw(st.sampled_from([None, (rows,)])),
        addend=draw(st.sampled_from([None, addend])),
        activation=activation,
        gate_layout=draw(st.sampled_from(cases.GATE_LAYOUTS)),
        integers=activation is None,
        **shared,
    )


@sampled(300, case=gemms())
def test_gemms(backend, case):
    Trial(backend, case).run()


@sampled(
    120,
    schemes=st.sampled_from(PAIRS),
    shape=st.tuples(st.integers(1, 3) | widths, widths, quantized_ks),
    dtype=dtypes,
    activation=activations,
    strides=layouts_of("a", "b", "a_scales", "b_scales", "out"),
)
def test_quantized_gemms(backend, schemes, shape, dtype, activation, strides):
    m, n, k = shape
    case = pair(schemes, 2 * m, 2 * n, k, dtype=dtype, activation=activation, integers=False, layouts=strides)
    Trial(backend, case).run()


@sampled(
    60,
    shape=shapes(2, widths),
    hidden=widths,
    outputs=widths,
    dtype=dtypes,
    activation=activations,
    strides=layouts_of(*mlp.NAMES, "out"),
)
def test_mlp(backend, shape, hidden, outputs, dtype, activation, strides):
    mlp.Trial(backend, shape[:-1], shape[-1], hidden, outputs, dtype, activation, layouts=strides).run()


operand_pairs = dtypes.map(lambda dtype: (dtype, dtype)) | st.sampled_from(
    [(quantized.ROWS, quantized.BLOCKS), ("bfloat16", quantized.MXFP4), ("float16", quantized.NVFP4)]
)


@sampled(
    60,
    counts=st.lists(sizes, min_size=3, max_size=7),
    n=widths,
    k=quantized_ks,
    operands=operand_pairs,
    out=dtypes,
    activation=activations,
    layout=layouts,
)
def test_grouped_linear(backend, counts, n, k, operands, out, activation, layout):
    *offsets, rows = itertools.accumulate(counts)
    case = grouped.Case(tuple(offsets), rows, n, k, *operands, out, (True, True), activation, layout=layout)
    grouped.run(backend, case, integers=False)


@sampled(
    40,
    routing=st.tuples(widths, st.integers(1, 4), st.integers(1, 9)),
    width=quantized_ks,
    hidden=quantized_ks,
    operands=operand_pairs,
    activation=activations,
    extras=st.booleans(),
    layout=layouts,
)
def test_moe(backend, routing, width, hidden, operands, activation, extras, layout):
    out = operands[0] if operands[0] in DTYPES else "bfloat16"
    experts.run(
        backend,
        experts.Case(*routing, width, hidden, *operands, out, activation, extras=extras, layout=layout),
    )


@st.composite
def attentions(draw):
    form = draw(st.sampled_from(["dense", "varlen", "paged", "paged varlen"]))
    batch, kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def lengths(ragged):
        return tuple(draw(widths) for _ in range(batch)) if ragged else (draw(widths),) * batch

    head_sizes = st.integers(1, 24) | st.sampled_from([32, 40, 64, 80, 128, 160, 256])
    return attention.Case(
        lengths("varlen" in form),
        lengths(form != "dense"),
        draw(head_sizes),
        form,
        draw(st.none() | head_sizes),
        kv_heads * draw(st.integers(1, 3)),
        kv_heads,
        draw(dtypes),
        is_causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(sizes, sizes)),
        softcap=draw(st.sampled_from([None, None, 5.0])),
        sinks=draw(st.booleans()),
        mask=draw(st.sampled_from([None, "bool", "float32"])) if form == "dense" else None,
        page_size=draw(st.sampled_from([1, 4, 16, 64])),
        layouts=draw(layouts_of("q", "k", "v", "out")),
    )


@sampled(100, case=attentions())
def test_attention(backend, case):
    attention.Trial(backend, case).run()


@sampled(40, seed=st.integers(100, 1 << 20), strides=layouts_of("x", "weight", "out", "residual"))
def test_conv2d(backend, seed, strides):
    conv.Trial(backend, replace(conv.drawn_case(seed), layouts=strides)).run()


@sampled(60, shape=shapes(1), dtype=dtypes, factors=dtypes, layout=layouts, out_layout=layouts | st.just("x"))
def test_layer_norm(backend, shape, dtype, factors, layout, out_layout):
    norms.check_layer_norm(backend, shape, dtype, layout, out_layout, factors)


@sampled(60, shape=shapes(1), dtype=dtypes, residual=st.booleans(), layout=layouts)
def test_rms_norm(backend, shape, dtype, residual, layout):
    norms.check_rms_norm(backend, shape, dtype, dtype if residual else None, layout)


@sampled(
    60,
    shape=shapes(3),
    groups=st.integers(1, 9),
    dtype=dtypes,
    layout=layouts | st.just("channels-last"),
    activation=st.sampled_from([None, "silu"]),
)
def test_group_norm(backend, shape, groups, dtype, layout, activation):
    shape = (shape[0], groups * shape[-1], *shape[1:-1])
    norms.check_group_norm(backend, shape, groups, dtype, layout, activation=activation)


@sampled(
    60,
    shape=shapes(2, quantized_ks),
    scheme=st.sampled_from(SCHEMES),
    dtype=dtypes,
    strides=st.tuples(layouts, layouts, layouts),
)
def test_quantize_and_dequantize(backend, shape, scheme, dtype, strides):
    shape = (*shape[:-2], 2 * shape[-2], shape[-1])
    check_quantize(backend, varied(shape, dtype), dtype, scheme, strides)
    parts, values = quantized.sample(np.random.default_rng(0), shape, scheme, integers=True)
    out = Placed(backend, shape, dtype, strides[0])
    rl.dequantize(quantized.PlacedQuantized(backend, scheme, parts, *strides[1:]).array, out=out.array)
    np.testing.assert_array_equal(out.values_after_writing(out.download()), reference.rounded(values, dtype))


@sampled(60, shape=shapes(2, sizes), axis=st.sampled_from([None, 0, 1, -1]), dtype=dtypes, layout=layouts)
def test_sum(backend, shape, axis, dtype, layout):
    check_sum(backend, shape, axis, dtype, layout)


@sampled(40, shape=shapes(1, sizes), value=st.floats(-6e4, 6e4, width=32), dtype=dtypes, layout=layouts)
def test_fill(backend, shape, value, dtype, layout):
    out = Placed(backend, shape, dtype, layout)
    rl.fill(out.array, value)
    assert (out.values_after_writing(out.download()) == reference.rounded(value, dtype)).all()


@sampled(
    60,
    shape=shapes(1),
    impl=st.sampled_from(streams.IMPLS),
    width=st.sampled_from([8, 16, 32, 64]),
    start=st.integers(0, 1 << 34),
    layout=layouts,
)
def test_random_bits(backend, shape, impl, width, start, layout):
    key, count = rl.random.key(start, impl), math.prod(shape)
    place = {"start": start, "total": start + count + 3}
    got = streams.sampled(backend, rl.random.bits, key, shape, f"uint{width}", layout, **place)
    np.testing.assert_array_equal(got.ravel(), streams.bits(key, width, count, *place.values()))


@sampled(
    60,
    shape=shapes(1),
    impl=st.sampled_from(streams.IMPLS),
    function=st.sampled_from([rl.random.normal, rl.random.uniform]),
    dtype=dtypes | st.just("float64"),
    start=st.integers(0, 999),
    layout=layouts,
)
def test_random_reals_are_slices_of_the_cpu_s_stream(backend, shape, impl, function, dtype, start, layout):
    key, total = rl.random.key(start, impl), start + math.prod(shape)
    got = streams.sampled(backend, function, key, shape, dtype, layout, start=start, total=total)
    assert got.tobytes() == function(key, (total,), dtype)[start:].tobytes()
