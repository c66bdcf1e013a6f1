"""One small call of every operation, for the frameworks that only pass arrays on."""

import numpy as np

import ridgeline as rl

ROWS, WEIGHT, HEADS, IMAGES = (6, 128), (128, 128), (1, 2, 9, 64), (1, 64, 16, 16)
PACKED, PAGES = (6, 2, 64), (2, 16, 2, 64)
BOUNDS = np.array([0, 2, 6], np.int32)
IDS = np.array([[0, 1], [1, 0]] * 3, np.int32)
KEY = rl.random.key(0)

# Each entry has the function and its operands. A tuple stands for random values of that shape.
CALLS = {
    "linear": (lambda x, w: rl.linear(x, w, activation="swiglu"), [ROWS, WEIGHT]),
    "matmul": (rl.matmul, [(5, 131), (131, 67)]),
    "addmm": (rl.addmm, [ROWS, ROWS, WEIGHT]),
    "mlp": (lambda x, w: rl.mlp(x, w, None, w, None, activation="relu"), [ROWS, WEIGHT]),
    "quantize": (lambda x: rl.dequantize(rl.quantize(x, "fp8_e4m3")), [ROWS]),
    "quantised linear": (
        lambda x, w: rl.linear(x, rl.prepare(rl.quantize(w, "mxfp4"), "linear")),
        [ROWS, WEIGHT],
    ),
    "grouped_linear": (rl.grouped_linear, [ROWS, (2, *WEIGHT), BOUNDS]),
    "routed_moe": (
        lambda *arrays, **settings: rl.routed_moe(*arrays, 1, **settings),
        [ROWS, (2, 256, 128), (2, *WEIGHT), (ROWS[0], 2)],
    ),
    "moe": (rl.moe, [ROWS, (2, 256, 128), (2, *WEIGHT), IDS, IDS.astype(np.float32)]),
    "attention": (lambda *qkv: rl.attention(*qkv, return_lse=True)[0], [HEADS] * 3),
    "attention_varlen": (rl.attention_varlen, [PACKED] * 3 + [BOUNDS] * 2),
    "attention_paged": (
        rl.attention_paged,
        [(2, 2, 1, 64), PAGES, PAGES, IDS[:2], np.array([5, 20], np.int32)],
    ),
    "FP8 attention": (lambda *qkv: rl.attention(*qkv, quantize_input="fp8_e4m3"), [HEADS] * 3),
    "FP8 cache": (
        lambda q, cache, *indices: rl.attention_paged(
            q, *[rl.quantize(cache, "fp8_e4m3", block=(1, -1))] * 2, *indices
        ),
        [(2, 2, 1, 64), PAGES, IDS[:2], np.array([5, 20], np.int32)],
    ),
    "merge_attention": (lambda *parts: rl.merge_attention(*parts)[0], [HEADS, HEADS[:-1]] * 2),
    "indexer_logits": (rl.indexer_logits, [(2, 2, 128), ROWS, (2, 2), BOUNDS[:2] * 0, BOUNDS[:2] + 6]),
    "indexer_logits_paged": (
        rl.indexer_logits_paged,
        [(2, 2, 4, 64), (2, 16, 64), (2, 2, 4), IDS[:2], IDS[:2] * 0 + 32],
    ),
    "conv2d": (lambda x, w: rl.conv2d(x, w, padding=1), [IMAGES, (64, 64, 3, 3)]),
    "conv3d": (lambda x, w: rl.conv3d(x, w, padding=((1, 0), 0, 0)), [(1, 8, 3, 4, 4), (8, 8, 2, 3, 3)]),
    "scaled linear": (lambda x, w, scale: rl.linear(x, w, scale=scale), [ROWS, WEIGHT, (128,)]),
    "modulated norm": (lambda x, w: rl.layer_norm(x, w, w, activation="silu"), [(2, *ROWS), (2, 1, 128)]),
    "group_norm": (lambda x: rl.group_norm(x, 4), [IMAGES]),
    "layer_norm": (rl.layer_norm, [ROWS]),
    "rms_norm": (lambda x, r: rl.rms_norm(x, residual=r)[0], [ROWS, ROWS]),
    "rms_norm_linear": (rl.rms_norm_linear, [ROWS, (128,), WEIGHT]),
    "rope": (rl.rope, [HEADS, (9, 32), (9, 32)]),
    "route": (lambda logits: rl.route(logits, 3)[1], [ROWS]),
    "sample": (lambda logits: rl.sample(logits, KEY, top_k=1), [ROWS]),
    "sum": (lambda x: rl.sum(x, 0), [(600, 40)]),
}


def operands_of(name):
    random = np.random.default_rng(0)
    return [
        random.normal(size=operand).astype(np.float16) / 4 if type(operand) is tuple else operand
        for operand in CALLS[name][1]
    ]


def assert_close(got, expected):
    """Allows for the different rounding of another device."""
    np.testing.assert_allclose(got, expected, rtol=0, atol=2.0**-8 * abs(expected).max(), strict=True)
