"""Runs a quantised checkpoint's linear layers in ridgeline, and checks the logits against transformers.

With no checkpoint, it first quantises a pretrained model with compressed-tensors. Needs torch, transformers
and compressed-tensors. Exits with status 1 if the logits differ from those of transformers' own loader.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import ridgeline as rl

PROMPT = "The highest mountain on Earth is"
GROUP = 64  # It divides the widths of small models too.


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, tensors: dict[str, Any], config: dict[str, Any]) -> None:
        super().__init__()
        self.weight = rl.prepare(rl.Quantized.from_checkpoint(tensors, config), "linear")
        self.bias = tensors.get("bias")

    def forward(self, x: Any) -> Any:
        return rl.linear(x, self.weight, self.bias)


def load_with_ridgeline(folder: Path, device: str, dtype: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    quantization = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("quantization_config")
    if quantization is None:
        raise ValueError("its config.json has no quantization_config")
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)

    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for path in folder.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(path, device).items():
            layer, _, last_part = name.rpartition(".")
            layers[layer][last_part] = tensor
    for name, tensors in layers.items():
        if any("scale" in part for part in tensors) and isinstance(
            model.get_submodule(name), torch.nn.Linear
        ):
            model.set_submodule(name, QuantizedLinear(tensors, quantization))
        else:
            model.get_submodule(name).load_state_dict(tensors, strict=False)
    return model.eval()


def quantize_into(folder: Path, name: str, preset: str) -> None:
    """Rounds each weight to the nearest code, with scales from the range of each block."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.strategy == "group":
        scheme.weights.group_size = min(scheme.weights.group_size, GROUP)
    config = quantization.QuantizationConfig(config_groups={"linear": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        blocks = layer.weight.reshape(*layer.weight_scale.shape, -1)
        layer.weight_scale.data, layer.weight_zero_point.data = calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), scheme.weights
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def cast_linear_layers(model: Any, dtype: Any) -> None:
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.bfloat16:
            layer.weight.data = layer.weight.data.to(dtype)


def matches_transformers(folder: Path, device: str) -> bool:
    # Both sides round every layer's result, so in 16 bits they agree only to a few units of that rounding.
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 1e-2)
    ours = load_with_ridgeline(folder, device, dtype)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    # compressed-tensors dequantises at the first call, and FP4 always to bfloat16.
    theirs.register_forward_pre_hook(lambda model, _: cast_linear_layers(model, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = ours.generate(
        **tokenizer(PROMPT, return_tensors="pt").to(device), max_new_tokens=12, do_sample=False
    )
    expected = theirs(tokens).logits.float()
    error = float((ours(tokens).logits - expected).norm() / expected.norm())
    print(tokenizer.decode(tokens[0]))
    count = sum(isinstance(module, QuantizedLinear) for module in ours.modules())
    print(f"{count} quantised layers; the logits differ from transformers' by {error:.1e}")
    return error <= tolerance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="the folder of a quantised language model")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model to quantise"
    )
    parser.add_argument(
        "--scheme", default="W4A16_ASYM", choices=["W4A16", "W4A16_ASYM", "W8A16", "MXFP4A16"]
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = arguments.checkpoint or Path(temporary)
        try:
            if arguments.checkpoint is None:
                quantize_into(folder, arguments.model, arguments.scheme)
            return 0 if matches_transformers(folder, arguments.device) else 1
        except (ImportError, OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            parser.error(f"cannot use {arguments.checkpoint or arguments.model}: {error}")


if __name__ == "__main__":
    sys.exit(main())
