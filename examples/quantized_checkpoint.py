"""Multiplies by the FP8 and FP4 weights of a safetensors file as they are stored, and checks the results.

Needs torch and safetensors. With no file, it writes a small one first. Exits with status 1 if a result
differs from PyTorch's on the decoded weight.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

import ridgeline as rl

FP8_BLOCK = 128
MXFP4_BLOCK = 32
NVFP4_BLOCK = 16
TOLERANCE = 2.0**-7  # This is twice the rounding error of a bfloat16 result.


def quantized_weights(checkpoint: Any) -> Iterator[tuple[str, rl.Quantized]]:
    """Yields each quantised weight by name.

    A Quantized is a view of the stored tensors, so nothing is converted.
    """
    for key in checkpoint.offset_keys():
        if key.endswith(".weight_scale_inv"):
            # DeepSeek-V3 and Qwen3. Despite their name, these are the scales that multiply the stored values.
            name = key.removesuffix("_scale_inv")
            data, scales = checkpoint.get_tensor(name), checkpoint.get_tensor(key)
            yield name, rl.Quantized(data, scales, "fp8_e4m3", block=(FP8_BLOCK, FP8_BLOCK))
        elif key.endswith("_blocks"):
            # gpt-oss. The data is uint8 [experts, N, K / 32, 16], and the scales uint8 [experts, N, K / 32].
            name = key.removesuffix("_blocks")
            data, scales = checkpoint.get_tensor(key), checkpoint.get_tensor(f"{name}_scales")
            yield name, rl.Quantized(data, scales, "mxfp4")
        elif key.endswith(".weight_scale_2"):
            # ModelOpt's NVFP4. Its global scale multiplies the stored values, as ridgeline's does.
            name = key.removesuffix("_scale_2")
            data, scales = checkpoint.get_tensor(name), checkpoint.get_tensor(f"{name}_scale")
            yield name, rl.Quantized(data, scales, "nvfp4", global_scale=checkpoint.get_tensor(key))
        elif key.endswith(".weight_global_scale"):
            # compressed-tensors' NVFP4. Its global scale divides the stored values.
            name = key.removesuffix("_global_scale")
            data, scales = checkpoint.get_tensor(f"{name}_packed"), checkpoint.get_tensor(f"{name}_scale")
            yield name, rl.Quantized(data, scales, "nvfp4", global_scale=1 / checkpoint.get_tensor(key))


def last_expert(weight: rl.Quantized) -> rl.Quantized:
    global_scale = None if weight.global_scale is None else weight.global_scale.flatten()[-1]
    format: Any = weight.format
    return rl.Quantized(weight.data[-1], weight.scales[-1], format, weight.block, global_scale=global_scale)


def decoded(weight: rl.Quantized) -> Any:
    """Dequantises a matrix with PyTorch alone, as the reference."""
    if weight.format == "fp8_e4m3":
        rows, columns = weight.shape
        scales = weight.scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        return weight.data.float() * scales[:rows, :columns].float()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=weight.data.device)
    codes = torch.stack([weight.data & 15, weight.data >> 4], dim=-1).flatten(-2).long()
    values = torch.cat([magnitudes, -magnitudes])[codes]
    if weight.format == "nvfp4":
        return values * weight.scales.float().repeat_interleave(NVFP4_BLOCK, 1) * weight.global_scale
    return (values * torch.exp2(weight.scales.float() - 127)[..., None]).flatten(-2)


def write_sample(path: Path) -> None:
    dense = rl.quantize(torch.randn(576, 1024) / 32, "fp8_e4m3", block=(FP8_BLOCK, FP8_BLOCK))
    experts = rl.quantize(torch.randn(4, 320, 2880) / 54, "mxfp4")
    query = rl.quantize(torch.randn(512, 1024) / 32, "nvfp4")
    tensors = {
        "layers.0.mlp.down_proj.weight": dense.data,
        "layers.0.mlp.down_proj.weight_scale_inv": dense.scales,
        "layers.1.mlp.experts.down_proj_blocks": experts.data.unflatten(-1, (-1, MXFP4_BLOCK // 2)),
        "layers.1.mlp.experts.down_proj_scales": experts.scales,
        "layers.2.self_attn.q_proj.weight": query.data,
        "layers.2.self_attn.q_proj.weight_scale": query.scales,
        "layers.2.self_attn.q_proj.weight_scale_2": query.global_scale,
    }
    safetensors.torch.save_file(tensors, path)


def check(path: Path, device: str) -> bool:
    errors = []
    with safetensors.safe_open(path, "pt", device=device) as checkpoint:
        for name, stored in quantized_weights(checkpoint):
            weight = last_expert(stored) if stored.ndim == 3 else stored
            x = torch.randn(8, weight.shape[-1], dtype=torch.bfloat16, device=device)
            ours, exact = rl.linear(x, weight), x.double() @ decoded(weight).double().T
            errors.append(float((ours - exact).norm() / exact.norm().clamp(min=1e-30)))
            print(f"{name}  {stored.format} {list(stored.shape)}  relative error {errors[-1]:.1e}")
    if not errors:
        raise ValueError("it holds no block-scaled FP8 or MXFP4 weight, and no NVFP4 one")
    return all(error <= TOLERANCE for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .safetensors file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.file or Path(folder) / "sample.safetensors"
        if arguments.file is None:
            write_sample(path)
        try:
            return 0 if check(path, arguments.device) else 1
        except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            parser.error(f"cannot use {path}: {error}")


if __name__ == "__main__":
    sys.exit(main())
