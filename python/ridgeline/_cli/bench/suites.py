"""The cases of each suite, as data. GEMM shapes are M x N x K."""

import itertools
import random
from collections.abc import Callable
from dataclasses import asdict, replace

from ridgeline._cli.bench.attention import CUDNN, Attention, PagedAttention
from ridgeline._cli.bench.attention_forms import (
    BFLOAT16,
    IS_CAUSAL,
    Fp8Attention,
    Fp8Cache,
    LatentAttention,
    MaskedAttention,
)
from ridgeline._cli.bench.conv import Conv
from ridgeline._cli.bench.conv3d import conv3d_cases
from ridgeline._cli.bench.deep_gemm_calls import SKIP_HEAD_MID, DeepGemmCall, ForwardPass
from ridgeline._cli.bench.deep_gemm_peer import DEEP_GEMM
from ridgeline._cli.bench.fill import Fill
from ridgeline._cli.bench.frameworks import frameworks_cases
from ridgeline._cli.bench.generate import generate_cases
from ridgeline._cli.bench.grouped import GroupedProduct, OneTokenContiguous
from ridgeline._cli.bench.indexer import IndexerLogits, PagedIndexerLogits
from ridgeline._cli.bench.linear import PLAIN, Linear
from ridgeline._cli.bench.mlp import AddmmLoop, Mlp
from ridgeline._cli.bench.models import INDUCTOR, Model
from ridgeline._cli.bench.moe import Moe
from ridgeline._cli.bench.networks import NETWORKS
from ridgeline._cli.bench.norm import COMPILED, GroupNorm, LayerNorm
from ridgeline._cli.bench.quantized import FP8, NT, Quantize, QuantizedProduct, Storage
from ridgeline._cli.bench.random import Normals, NormalSum, Sum
from ridgeline._cli.bench.served import ServedProduct, Weight
from ridgeline._cli.bench.webgpu import WebGpuAttention, WebGpuConv, WebGpuNormals, WebGpuUnet
from ridgeline._cli.bench.workload import Case
from ridgeline._ops.devices import Device

LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
DEEPSEEK = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
_SERVED = [(4096, 4096), (28672, 4096)]
_EXPERTS = [(4096, 7168), (7168, 2048)]
_LAYOUTS = ("nt", "nn", "tn", "tt")
LARGE = [(size, size, size) for size in (2048, 4096, 8192)] + [(4096, n, k) for n, k in LLAMA[:1] + LLAMA[2:]]
DECODE = [(m, n, k) for m in (1, 16, 128) for n, k in LLAMA]
_DIFFUSION = [
    (8192, 320, 320),
    (8192, 2560, 320),
    (8192, 320, 1280),
    (2048, 640, 640),
    (2048, 5120, 640),
    (512, 1280, 1280),
    (512, 10240, 1280),
    (512, 1280, 5120),
    (154, 1280, 768),
]
SHORT = [*_DIFFUSION, (1024, 1024, 1024), (1 << 20, 768, 256), (1 << 20, 256, 768)]
_QUICK = {
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (1, 4096, 4096),
    (16, 6144, 4096),
    (128, 4096, 4096),
    *_DIFFUSION[::2],
}
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu")

# Heads, queries, keys and head_dim, in Stable Diffusion 1.5 and XL.
_DIFFUSION_ATTENTION = [
    (8, 4096, 4096, 40),
    (8, 1024, 1024, 80),
    (8, 256, 256, 160),
    (8, 4096, 77, 40),
    (8, 1024, 77, 80),
    (10, 4096, 4096, 64),
    (20, 1024, 1024, 64),
]
_LONG_ATTENTION = [
    Attention(1, 24, 4608, 4608, 128),
    Attention(1, 16, 16384, 16384, 128),
    Attention(4, 32, 4096, 4096, 128, causal=True),
    Attention(1, 16, 16384, 16384, 128, causal=True),
    Attention(1, 12, 32760, 32760, 128),
    Attention(2, 8, 8192, 8192, 256),
]
# Batch, heads, length and head_dim.
_SHORT_CAUSAL = [
    (1, 32, 512, 128),
    (1, 32, 1024, 128),
    (1, 24, 2048, 128),
    (2, 16, 2048, 128),
    (4, 12, 1024, 64),
    (1, 20, 2048, 64),
]

# The convolutions of Stable Diffusion's UNets and of its VAE decoder.
_DIFFUSION_CONVS = [
    *(
        Conv(2, side, channels, filters)
        for side, filters in ((64, 320), (32, 640), (16, 1280), (8, 1280))
        for channels in (filters, 2 * filters)
    ),
    Conv(2, 64, 320, 320, stride=2),
    Conv(2, 64, 4, 320),
    Conv(2, 64, 320, 320, taps=1),
    Conv(2, 128, 320, 320),
    *(Conv(1, side, channels, channels) for side, channels in ((512, 128), (256, 256), (128, 512))),
]
_WINOGRAD_CONVS = [
    *_DIFFUSION_CONVS[0:4:2],
    *_DIFFUSION_CONVS[-4:],
    Conv(2, 32, 640, 640, upsample=2),
    Conv(2, 16, 1280, 1280, upsample=2),
    Conv(1, 128, 512, 512, upsample=2),
]
_OTHER_CONVS = [
    Conv(32, 224, 3, 64, 7, 2),
    Conv(32, 56, 144, 144, groups=144),
    Conv(32, 14, 384, 384, 7, groups=384),
    Conv(32, 56, 96, 96, 7, groups=96),
    Conv(32, 28, 240, 240, 5, groups=240),
    Conv(32, 56, 144, 144, 5, 2, groups=144),
    Conv(32, 224, 3, 64, 7, 4),
    Conv(32, 224, 3, 64, 11, 4),
]
# The channel counts at each image size, in Stable Diffusion 1.5.
_GROUP_NORMS = {
    64: (320, 640, 960),
    32: (320, 640, 960, 1280, 1920),
    16: (640, 1280, 1920, 2560),
    8: (1280, 2560),
}
_LAYER_NORMS = [(8192, 320), (2048, 640), (512, 1280), (128, 1280)]

_SAMPLED_COUNT = 40
_SAMPLED_ROWS = (1, 4, 8, 32, 64, 96, 200, 256, 512, 777, 1024, 2048, 3000, 4096, 8192, 16384)
_SAMPLED_WIDTHS = (256, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 8192, 11008)


def sampled_shapes(seed: int, count: int = _SAMPLED_COUNT) -> list[tuple[int, int, int]]:
    """Samples GEMM shapes that no one has tuned for. In every fourth, N and K are only multiples of 8."""
    rng = random.Random(seed)

    def width(ragged: bool) -> int:
        return rng.choice(_SAMPLED_WIDTHS) + (8 * rng.randrange(1, 16, 2) if ragged else 0)

    return [
        (rng.choice(_SAMPLED_ROWS), width(index % 4 == 3), width(index % 4 == 3)) for index in range(count)
    ]


def _group(name: str, shapes: list[tuple[int, int, int]], dtype: str = "bfloat16") -> list[Case]:
    return [Case(name, Linear(*shape, dtype), quick=shape in _QUICK) for shape in shapes]


def _linear(device: Device, seed: int) -> list[Case]:
    if device.kind == "cpu":
        cubes = [
            Case("square", Linear(size, size, size, "float32"), quick=True) for size in (512, 1024, 2048)
        ]
        return cubes + _group("diffusion", _DIFFUSION, "float32") + _cpu_decode("bfloat16")

    fused = [
        Case(
            "epilogue",
            variant,
            against=PLAIN,
            quick=variant.n == variant.k == 4096 and variant.activation == "swiglu",
        )
        for plain in (Linear(*shape) for shape in LARGE)
        for variant in (
            *(replace(plain, activation=name) for name in _ACTIVATIONS),
            replace(plain, residual=True),
        )
    ]
    return [
        *_group("large", LARGE),
        *_group("decode", DECODE),
        *_group("short", SHORT),
        *(Case("drawn", Linear(*shape)) for shape in sampled_shapes(seed)),
        *fused,
        Case("misaligned", Linear(4095, 4095, 4095), quick=True),
    ]


def _cpu_decode(weight: Storage) -> list[Case]:
    return [
        Case("decode", QuantizedProduct(1, n, k, "bfloat16", weight), against="torch", quick=n == k)
        for n, k in LLAMA
    ]


def _fp8(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [
            *_cpu_decode("fp8_e4m3"),
            *(
                Case("layouts", QuantizedProduct(128, 512, 1024, layout=layout), against=NT)
                for layout in _LAYOUTS[1:]
            ),
            Case("quantize", Quantize(512, 7168)),
        ]
    return [
        *(
            Case(
                group, QuantizedProduct(m, n, k), against=DEEP_GEMM, quick=m >= 128 and (n, k) == (4096, 7168)
            )
            for group, rows in (("decode", (1, 64, 128)), ("large", (4096,)))
            for m in rows
            for n, k in DEEPSEEK
        ),
        *(
            Case("layouts", QuantizedProduct(m, n, k, layout=layout), against=NT)
            for m in (128, 4096)
            for n, k in DEEPSEEK
            for layout in _LAYOUTS[1:]
        ),
        *(
            Case("by rows", ServedProduct(m, n, k, "fp8_e4m3", "fp8_e4m3"))
            for m in (16, 256, 4096)
            for n, k in _SERVED
        ),
        Case("quantize", Quantize(4096, 7168), quick=True),
    ]


def _fp4(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return _cpu_decode("mxfp4")
    inputs: dict[str, Storage] = {"fp8 input": "fp8_e4m3", "bf16 input": "bfloat16"}
    return [
        Case(group, QuantizedProduct(m, n, k, storage, "mxfp4"), against=FP8, quick=m == 1 and n == k)
        for group, storage in inputs.items()
        for m in (1, 16)
        for n, k in LLAMA
    ]


def _int4(device: Device, _seed: int) -> list[Case]:
    four_bit: tuple[Weight, ...] = ("int4", "mxfp4")
    if device.kind == "cpu":
        return [Case("decode", ServedProduct(1, 4096, 4096, weight)) for weight in (*four_bit, "int8")]
    return [
        *(
            Case(group, ServedProduct(m, n, k, weight))
            for group, rows in (("decode", (1, 16)), ("batches", (64, 256)), ("prompts", (4096,)))
            for weight, m, (n, k) in itertools.product(four_bit, rows, _SERVED)
        ),
        *(
            Case("fp8 input", ServedProduct(m, n, k, weight, "fp8_e4m3"))
            for weight, m, (n, k) in itertools.product(four_bit, (256, 4096), _SERVED)
        ),
        *(Case("int8", ServedProduct(m, *_SERVED[1], "int8")) for m in (1, 64, 4096)),
    ]


def _grouped(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [
            Case("decode", GroupedProduct(8, 4, 512, 1024)),
            Case("ragged", GroupedProduct(8, 48, 512, 1024, skewed=True), quick=True),
        ]
    sample = itertools.product((1, 8, 16), (128, 1024, 4096), ((1024, 4096), (4096, 8192)))
    return [
        *(
            Case(
                "sweep",
                GroupedProduct(groups, rows, *sizes),
                quick=(groups, rows, sizes[0]) == (8, 128, 1024),
            )
            for groups, rows, sizes in sample
        ),
        Case("sweep", GroupedProduct(4, 16384, 8192, 4096)),
        *(Case("decode", GroupedProduct(32, rows, n, k)) for rows in (4, 16, 64) for n, k in _EXPERTS),
        *(
            Case("one token", OneTokenContiguous(n, k), needs_torch=True)
            for n, k in ((1536, 2048), (2048, 768))
        ),
        *(
            Case("ragged", GroupedProduct(32, 192, n, k, skewed))
            for skewed in (False, True)
            for n, k in _EXPERTS
        ),
    ]


def _grouped_sweep(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return []
    rows = (128, 1024, 2048, 4096, 8192, 12288, 16384)
    shapes = itertools.product((1, 4, 8, 16), rows, (1024, 4096, 8192), (4096, 8192))
    return [Case("sweep", GroupedProduct(*shape)) for shape in shapes]


def _moe(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [Case("layer", Moe(64, 8, 512, 256, 2)), Case("gpt-oss", Moe(4, 8, 480, 480, 2, "mxfp4"))]
    return [
        *(
            Case("layer", Moe(tokens, *sizes, top_k=8))
            for sizes in ((32, 7168, 2048), (16, 4096, 1536))
            for tokens in (8, 64, 512, 4096)
        ),
        *(Case("qwen3", Moe(tokens, 128, 2048, 768, 8)) for tokens in (1, 16, 64, 256, 4096)),
        *(Case("gpt-oss", Moe(tokens, 128, 2880, 2880, 4, "mxfp4")) for tokens in (1, 16, 64)),
    ]


def _attention(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [
            *(
                Case("diffusion", Attention(2, *sizes, dtype="float32"), quick=sizes == (8, 1024, 77, 80))
                for sizes in _DIFFUSION_ATTENTION
            ),
            Case("paged decode", PagedAttention(4, 1024)),
        ]
    paged = (PagedAttention(*sizes) for sizes in itertools.product((1, 32, 256), (1024, 8192, 32768)))
    return [
        *(
            Case("diffusion", Attention(2, *sizes), against=CUDNN, quick=sizes[3] == 40)
            for sizes in _DIFFUSION_ATTENTION
        ),
        *(Case("long", workload, against=CUDNN) for workload in _LONG_ATTENTION),
        *(
            Case("paged decode", workload)
            for workload in paged
            # Only Hopper cards are sure to have room for the largest.
            if workload.cost.bytes_read < 5e9 or device.architecture == "sm_90"
        ),
        *(
            Case("short causal", Attention(batch, heads, length, length, size, causal=True), against=CUDNN)
            for batch, heads, length, size in _SHORT_CAUSAL
        ),
        *(Case("VAE", Attention(1, 1, length, length, 512)) for length in (4096, 16384)),
        *(
            Case(
                "mask",
                MaskedAttention(2, 16, length, length, 128, mask=mask),
                against=IS_CAUSAL,
                needs_torch=True,
            )
            for length, mask in itertools.product((2048, 8192), ("bool", "bfloat16"))
        ),
        *(
            Case("FP8", Fp8Attention(**asdict(workload)), needs_torch=True, against=BFLOAT16)
            for workload in _LONG_ATTENTION[::2]
        ),
        *(
            Case("FP8 cache", Fp8Cache(*sizes), needs_torch=True)
            for sizes in ((1, 8192), (32, 1024), (32, 8192), (256, 1024))
        ),
        *(
            Case("latent", LatentAttention(batch, 4096, heads))
            for batch, heads in ((1, 16), (32, 16), (32, 128))
        ),
    ]


def _indexer(device: Device, _seed: int) -> list[Case]:
    if device.architecture != "sm_90":
        return [
            Case("dense", IndexerLogits(64, 1024, 64, 128), needs_torch=True),
            Case("paged", PagedIndexerLogits(16, 1, 1024, 64), needs_torch=True),
        ]
    dense = itertools.product((2048, 8192), (8192, 65536), (32, 64), (32, 64, 128))
    paged = itertools.product(((256, 8192), (256, 65536), (4096, 8192)), (1, 2), (32, 64))
    return [
        *(Case("dense", IndexerLogits(*sizes), needs_torch=True) for sizes in dense),
        *(
            Case("paged", PagedIndexerLogits(batch, queries, keys, heads), needs_torch=True)
            for (batch, keys), queries, heads in paged
        ),
    ]


def _conv(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [
            *(
                Case("winograd", replace(conv, dtype="float32"), quick=conv.channels == 320)
                for conv in _DIFFUSION_CONVS[:4]
            ),
            *(
                Case("other", replace(conv, images=2, dtype="float32"))
                for conv in (*_DIFFUSION_CONVS[8:11], *_OTHER_CONVS)
            ),
        ]
    return [
        *(
            Case("diffusion", replace(conv, algorithm="direct"), quick=conv is _DIFFUSION_CONVS[0])
            for conv in _DIFFUSION_CONVS
        ),
        *(Case("winograd", replace(conv, algorithm="winograd")) for conv in _WINOGRAD_CONVS),
        *(Case("other", conv) for conv in _OTHER_CONVS),
    ]


def _norm(device: Device, _seed: int) -> list[Case]:
    dtype, against = ("float32", None) if device.kind == "cpu" else ("float16", COMPILED)
    return [
        *(
            Case("group", GroupNorm(2, side, channels, dtype), against=against)
            for side, widths in _GROUP_NORMS.items()
            for channels in widths
        ),
        *(Case("layer", LayerNorm(*sizes, dtype), against=against) for sizes in _LAYER_NORMS),
    ]


def _mlp(device: Device, _seed: int) -> list[Case]:
    rows, dtype = (1 << 12, "float32") if device.kind == "cpu" else (1 << 20, "bfloat16")
    return [
        Case("plain", Mlp(rows, 256, 768, dtype)),
        Case("gelu", Mlp(rows, 256, 768, dtype, "gelu_tanh")),
        *(Case("narrow", Mlp(rows // 4, width, 4 * width, dtype, "relu")) for width in (64, 128)),
        Case("loop", AddmmLoop(rows, 256, 768, dtype), measure="eager", needs_torch=True),
    ]


def _models(device: Device, _seed: int) -> list[Case]:
    if device.kind == "cpu":
        return [Case("step", Model("tiny", dtype="float32"), needs_torch=True)]

    def step(group: str, model: Model) -> Case:
        # Repeat the call often enough that the final synchronisation counts for little.
        return Case(group, model, "eager", repeats=max(8, min(20, round(2e13 / model.cost.flops))))

    cases = [
        *(
            case
            for network in ("sd15", "sdxl")
            for case in (
                Case("first result", Model(network), measure="first", against=INDUCTOR),
                step("step", Model(network)),
                step("frozen step", Model(network, freeze=True)),
                Case("loop", Model(network, steps=30), measure="eager"),
            )
        ),
        *(step("step", Model(network)) for network in NETWORKS if network not in ("sd15", "sdxl", "tiny")),
        *(step("fp8 step", Model(network, fp8=True)) for network in ("flux, 6 blocks", "wan, 2 blocks")),
    ]
    return [replace(case, needs_torch=True) for case in cases]


def _random(device: Device, _seed: int) -> list[Case]:
    paths = (50_000, 252)
    large = paths if device.kind == "cpu" else (1 << 14, 1 << 14)
    # JAX's calls cannot be recorded in a graph.
    many, few = (2, 2) if device.kind == "cpu" else (200, 20)
    return [
        Case("first call", NormalSum(*paths), "first"),
        Case("drawn sum", NormalSum(*paths), "eager", many),
        Case("stored sum", NormalSum(*paths, stored=True), "eager", many),
        Case("threefry", Normals(*large), "eager", few),
        Case("threefry legacy", Normals(*large, "threefry_legacy"), "eager", few),
        Case("philox", Normals(*large, "philox"), quick=True),
        *(
            Case("sum", Sum(*large, axis, dtype))
            for dtype in ("float32", "bfloat16")
            for axis in (None, 0, 1)
        ),
    ]


def _deep_gemm(device: Device, seed: int) -> list[Case]:
    on_cpu = device.kind == "cpu"
    m, n, k = (1, 8, 128) if on_cpu else (128, 4096, 7168)
    small = (1, 256, 16) if on_cpu else (128, 1024, 1024)
    direct = [
        *(DeepGemmCall(f"fp8_gemm_{layout}", m, n, k) for layout in _LAYOUTS),
        DeepGemmCall("fp8_gemm_nt", m, n, k, row_major_scales=True),
    ]
    others = [
        DeepGemmCall("fp8_gemm_nt", *small, accumulate=True),
        DeepGemmCall(SKIP_HEAD_MID, *small),
        *(
            DeepGemmCall(f"{family}_gemm_{layout}", *small)
            for family in ("bf16", "cublaslt")
            for layout in _LAYOUTS
        ),
    ]
    passes = [ForwardPass(layout, m, n, k) for layout in _LAYOUTS]
    # DeepGEMM keeps what it compiles on disk, so a shape is new only if it changes from run to run.
    new_shape = DeepGemmCall("fp8_gemm_nt", m, n + 8 * (1 + seed % 256), k)
    cases = [
        *(Case("fp8 calls", call, measure="host", quick=call is direct[0]) for call in direct),
        *(Case("other calls", call, measure="host") for call in others),
        *(Case("eager pass", forward, measure="eager") for forward in passes),
        *(Case("graph pass", forward) for forward in passes if not on_cpu),
        Case("new shape", new_shape, measure="first"),
    ]
    return [replace(case, needs_torch=True) for case in cases]


def _dispatch(device: Device, seed: int) -> list[Case]:
    # On the CPU a call returns only when its work is done, so the problem is as small as can be.
    small = Linear(8, 8, 8, "float32") if device.kind == "cpu" else Linear(128, 1024, 1024)
    return [
        Case("allocating", small, measure="host", quick=True),
        Case("with out=", replace(small, out=True), measure="host", quick=True),
        Case("fill", Fill(4 << 10), measure="host", quick=True),
        Case("fill", Fill(256 << 20 if device.kind == "cpu" else 1 << 30), quick=True),
        *_deep_gemm(device, seed),
    ]


def _webgpu(device: Device, seed: int) -> list[Case]:
    if device.is_software:
        return [
            Case("linear", Linear(128, 128, 128, "float16"), quick=True),
            Case("attention", WebGpuAttention(1, 2, 64, 77, 40, dtype="float16"), quick=True),
            Case("winograd", WebGpuConv(1, 16, 32, 32, algorithm="winograd"), quick=True),
            Case("random", WebGpuNormals(500, 252), quick=True),
            Case("unet", WebGpuUnet("tiny"), measure="eager", needs=("torch", "diffusers")),
        ]
    gemms = [(4096, 4096, 4096), *_DIFFUSION[:8]]
    convolutions = [
        (64, 320, 320),
        (64, 640, 320),
        (32, 640, 640),
        (32, 1280, 640),
        (16, 1280, 1280),
        (8, 1280, 1280),
    ]
    return [
        *(Case("linear", Linear(*shape, "float16"), quick=True) for shape in gemms),
        *(
            Case("attention", WebGpuAttention(2, *sizes, dtype="float16"), quick=True)
            for sizes in _DIFFUSION_ATTENTION[:5]
        ),
        *(
            Case("winograd", WebGpuConv(2, *sizes, algorithm="winograd"), quick=True)
            for sizes in convolutions
        ),
        Case("random", WebGpuNormals(50000, 252), quick=True),
        Case("unet", WebGpuUnet("sd15"), measure="eager", needs=("torch", "diffusers")),
    ]


SUITES: dict[str, Callable[[Device, int], list[Case]]] = {
    "linear": _linear,
    "dispatch": _dispatch,
    "fp8": _fp8,
    "fp4": _fp4,
    "int4": _int4,
    "grouped": _grouped,
    "grouped-sweep": _grouped_sweep,
    "moe": _moe,
    "attention": _attention,
    "indexer": _indexer,
    "conv": _conv,
    "conv3d": conv3d_cases,
    "norm": _norm,
    "mlp": _mlp,
    "models": _models,
    "generate": generate_cases,
    "random": _random,
    "frameworks": frameworks_cases,
    "webgpu": _webgpu,
}

# The packages without which a suite cannot run.
REQUIREMENTS = {
    "models": ("torch", "diffusers", "transformers", "timm"),
    "conv3d": ("torch",),
    "generate": ("torch", "transformers"),
}
