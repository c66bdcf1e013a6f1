"""Prints the error that `accelerate`'s FP8 layers give a pretrained vision transformer.

fp8_layer_error.py MODEL PICTURE

An error is the norm of the difference from float32's last hidden state, over the norm of that state.
"""

import sys

import torch
import transformers

from ridgeline._integrations.diffusers import quantize_to_fp8


def main(name: str, picture: str) -> None:
    torch.set_grad_enabled(False)
    image = transformers.image_utils.load_image(picture)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt").pixel_values
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    expected = model(pixels).last_hidden_state

    def error() -> float:
        return float((model(pixels.bfloat16()).last_hidden_state - expected).norm() / expected.norm())

    model.bfloat16()
    print(f"bfloat16: {error():.4f}")
    quantize_to_fp8(model)
    print(f"FP8: {error():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
