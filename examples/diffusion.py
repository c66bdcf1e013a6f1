"""Draws one picture or video with any pipeline of diffusers as it is, and again after `rl.accelerate`.

Needs torch, transformers and diffusers. Prints both times, how far the pictures differ, and where a
picture of one step spends its time.
"""

import argparse
import time
from typing import Any

import diffusers
import numpy as np
import torch

import ridgeline as rl


def generate(pipeline: Any, prompt: str, steps: int) -> tuple[Any, float]:
    """Returns the frames, of which a picture has one, and the seconds that they took."""
    start = time.perf_counter()
    generator = torch.Generator().manual_seed(0)
    result = pipeline(
        prompt=prompt, num_inference_steps=steps, generator=generator, output_type="np", return_dict=False
    )[0]
    return result.reshape(-1, *result.shape[-3:]), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="a mountain ridge at dawn, above the clouds")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--freeze", action="store_true", help="promise that the weights will not change")
    parser.add_argument("--fp8", action="store_true", help="trade accuracy for speed")
    parser.add_argument("--output", default="ridgeline.png", help="a video becomes an animation")
    arguments = parser.parse_args()

    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    pipeline = diffusers.DiffusionPipeline.from_pretrained(arguments.model, torch_dtype=dtype)
    pipeline.to(arguments.device).set_progress_bar_config(disable=True)

    def generate_thrice(label: str) -> Any:
        """The first call compiles, and the second records the decoder's CUDA graph."""
        pictures, seconds = zip(
            *(generate(pipeline, arguments.prompt, arguments.steps) for _ in range(3)), strict=True
        )
        print(f"{label}: {seconds[-1]:.3f} s a picture, and {seconds[0]:.1f} s for the first")
        return pictures[-1]

    theirs = generate_thrice("PyTorch")
    rl.accelerate(pipeline, freeze=arguments.freeze, quantize="fp8_e4m3" if arguments.fp8 else None)
    ours = generate_thrice("ridgeline")
    first, *rest = pipeline.numpy_to_pil(ours)
    first.save(arguments.output, save_all=bool(rest), append_images=rest, duration=60)
    difference = 255 * np.abs(ours - theirs).mean()
    print(f"mean difference: {difference:.2f} of 255\n")
    print(rl.compile_report(generate, pipeline, arguments.prompt, 1))


if __name__ == "__main__":
    main()
