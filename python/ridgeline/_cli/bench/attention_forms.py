"""The `attention` suite's workloads with masks, FP8 or a latent cache."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import ridgeline
from ridgeline._cli.bench.attention import Attention, PagedAttention, planned, rows_are_right
from ridgeline._cli.bench.libraries import Call, Library, installed
from ridgeline._cli.bench.quantized import described
from ridgeline._cli.bench.workload import OURS, Cost, Operands
from ridgeline._ops.devices import Device
from ridgeline._ops.schema import Array, describe

BFLOAT16, IS_CAUSAL = "ridgeline bf16", "ridgeline is_causal"

_WHOLE = (-1, -1)
_LATENT_VALUES = 512


@dataclass(frozen=True)
class MaskedAttention(Attention):
    """A causal pattern, given as a mask for each sequence. transformers makes both kinds."""

    causal: bool = True
    mask: str = "bool"

    @property
    def name(self) -> str:
        return f"{super().name}, {self.mask} mask"

    def operands(self, library: Library) -> Operands:
        torch, operands = library.xp, super().operands(library)
        mask = operands["q"].new_ones((self.batch, 1, self.queries, self.keys), dtype=torch.bool).tril()
        if self.mask != "bool":
            mask = ~mask * operands["q"].new_tensor(torch.finfo(torch.bfloat16).min)
        return {**operands, "attn_mask": mask}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        q, k, v, mask = operands.values()
        return {
            OURS: lambda: ridgeline.attention(q, k, v, mask),
            IS_CAUSAL: lambda: ridgeline.attention(q, k, v, is_causal=True),
            "torch": lambda: library.xp.nn.functional.scaled_dot_product_attention(q, k, v, mask),
        }

    def kernel(self, device: Device) -> str:
        place = (device.kind, device.index)
        inputs = [describe(shape, self.dtype, *place) for shape in self._shapes().values()]
        return planned(
            "attention",
            (*inputs, None, describe((self.batch, 1, self.queries, self.keys), self.mask, *place)),
        )


@dataclass(frozen=True)
class Fp8Attention(Attention):
    """q, k and v are quantised beforehand, with one scale a head."""

    @property
    def name(self) -> str:
        return f"{super().name}, FP8"

    @property
    def cost(self) -> Cost:
        cost = super().cost
        return replace(cost, bytes_read=cost.bytes_read // 2, fp8=True)

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        rounded = [ridgeline.quantize(array, "fp8_e4m3", block=_WHOLE) for array in operands.values()]
        plain = functools.partial(ridgeline.attention, *operands.values(), is_causal=self.causal)
        calls: dict[str, Call] = {
            OURS: lambda: ridgeline.attention(*rounded, is_causal=self.causal),
            "ridgeline quantize_input": functools.partial(plain, quantize_input="fp8_e4m3"),
            BFLOAT16: plain,
        }
        if device.architecture == "sm_90" and (peer := installed("flash_attn_interface")) is not None:
            rows_first = (array.data.transpose(1, 2) for array in rounded)
            scales = {
                f"{name}_descale": array.scales[..., 0, 0] for name, array in zip("qkv", rounded, strict=True)
            }
            calls["flash 3"] = functools.partial(
                peer.flash_attn_func, *rows_first, causal=self.causal, **scales
            )
        return calls

    def is_right(self, library: Library, operands: Operands, result: Array, slack: float = 2) -> bool:
        real = {
            name: ridgeline.dequantize(ridgeline.quantize(array, "fp8_e4m3", block=_WHOLE))
            for name, array in operands.items()
        }
        return super().is_right(library, real, result, slack)

    def kernel(self, device: Device) -> str:
        shapes = self._shapes()
        inputs = [described(device, shape, "fp8_e4m3", {"fp8_e4m3": _WHOLE}) for shape in shapes.values()]
        return planned(
            "attention", (*inputs, None, None), self.causal, described(device, shapes["q"], "bfloat16")
        )


@dataclass(frozen=True)
class Fp8Cache(PagedAttention):
    @property
    def name(self) -> str:
        return f"{super().name}, FP8"

    @property
    def cost(self) -> Cost:
        cost = super().cost
        return replace(cost, bytes_read=cost.bytes_read // 2)

    def _rounded(self, library: Library, operands: Operands) -> dict[str, Array]:
        scale = operands["q"].new_ones(1, dtype=library.xp.float32)
        return {
            name: ridgeline.Quantized(operands[name].to(library.xp.float8_e4m3fn), scale, "fp8_e4m3", _WHOLE)
            for name in ("k_cache", "v_cache")
        }

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        rounded = {**operands, **self._rounded(library, operands)}
        return {
            OURS: lambda: ridgeline.attention_paged(**rounded),
            BFLOAT16: lambda: ridgeline.attention_paged(**operands),
        }

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        real = {name: cache.data.bfloat16() for name, cache in self._rounded(library, operands).items()}
        return super().is_right(library, {**operands, **real}, result)

    def _described_caches(self, device: Device) -> tuple[Any, Any]:
        place = (device.kind, device.index)
        data, scale = describe(self._shapes()["k_cache"], "uint8", *place), describe((1,), "float32", *place)
        cache = (data, scale, None, "fp8_e4m3", *_WHOLE)
        return cache, cache


@dataclass(frozen=True)
class LatentAttention(PagedAttention):
    """DeepSeek's decoding: all heads share one cache, whose first columns are also the values."""

    kv_heads: int = 1
    size: int = 576
    page_size: int = 64

    @property
    def name(self) -> str:
        return f"{self.batch} x {self.heads} x {self.keys} keys, latent"

    @property
    def cost(self) -> Cost:
        scores, rows = self.batch * self.heads * self.keys, self.batch * self.heads
        read = 2 * self.size * (self.batch * self.keys + rows)
        return Cost(
            2.0 * scores * (self.size + _LATENT_VALUES), read, 2 * rows * _LATENT_VALUES, exponentials=scores
        )

    def operands(self, library: Library) -> Operands:
        operands = super().operands(library)
        return {**operands, "v_cache": operands["k_cache"][..., :_LATENT_VALUES]}

    def contenders(self, library: Library, device: Device, operands: Operands) -> dict[str, Call]:
        calls: dict[str, Call] = {OURS: lambda: ridgeline.attention_paged(**operands)}
        if (
            library.name == "torch"
            and device.architecture == "sm_90"
            and (peer := installed("flash_mla")) is not None
        ):
            q, cache, _, table, lengths = operands.values()
            plan, splits = peer.get_mla_metadata()
            calls["flash mla"] = lambda: peer.flash_mla_with_kvcache(
                q[:, None], cache, table, lengths, _LATENT_VALUES, plan, splits
            )
        return calls

    def is_right(self, library: Library, operands: Operands, result: Array) -> bool:
        keys = (operands["k_cache"][pages].reshape(self.keys, self.size) for pages in operands["page_table"])
        return all(
            rows_are_right(library, q, k, k[:, :_LATENT_VALUES], got, None)
            for q, k, got in zip(operands["q"], keys, result, strict=True)
        )

    @property
    def _value_size(self) -> int:
        return _LATENT_VALUES
