"""Runs clang-tidy on every file of a build: `python tools/tidy.py BUILD_FOLDER`.

clang does not take nvcc's flags, so CUDA files get a command line of their own.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The tiles are instances of a few templates. These cover the cooperative, ping-pong, scaled, fast-accum,
# quantising and swapped GEMMs, and attention with a mask, with a reduction across its cluster, and with wide
# heads.
CHECKED_TILES = (
    "hopper_gemm/tile_128x256_consumers_2_all_types.cu",
    "hopper_gemm/tile_128x160_consumers_2_ping_pong.cu",
    "hopper_gemm/tile_scaled_128x128_consumers_2_all_types.cu",
    "hopper_gemm/tile_scaled_128x128_consumers_2_ping_pong_store_slots_1_quantizes_fast_accum.cu",
    "hopper_gemm/tile_swapped_grouped_8x128_consumers_4_store_slots_0.cu",
    "attention_0.cu",
    "attention_7.cu",
    "attention_20.cu",
    "portable_gemm/tile_128x128_2_2_64_3_2_0_78.cu",
    "portable_attention_0.cu",
)


def cuda_flags(build: Path) -> list[str]:
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    return [
        *(
            "-xcuda",
            "--cuda-device-only",
            "--cuda-gpu-arch=sm_90a",
            "-nocudalib",
            "-Wno-unknown-cuda-version",
        ),
        *("-std=c++20", f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"),
        *(
            "-DRIDGELINE_CHECKED",
            "-Xclang",
            "-target-sdk-version=13.0",
            f"-I{ROOT}/src",
            f"-isystem{build}/generated",
        ),
    ]


def commands(build: Path) -> list[list[str]]:
    files = sorted(
        {Path(entry["file"]) for entry in json.loads((build / "compile_commands.json").read_text())}
    )
    ours = [file for file in files if not file.is_relative_to(build)]
    if any(file.suffix == ".cu" for file in ours):
        ours += [build / "generated" / name for name in CHECKED_TILES]
    tidy = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy"]
    host_flags = [f"-p={build}", "--removed-arg=-mstringop-strategy=libcall"]
    return [
        [*tidy, str(file), *(["--", *cuda_flags(build)] if file.suffix == ".cu" else host_flags)]
        for file in ours
    ]


def passes(command: list[str]) -> bool:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        print(finished.stdout, finished.stderr, flush=True)
    return finished.returncode == 0


def main() -> int:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, commands(Path(sys.argv[1]).resolve())))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
