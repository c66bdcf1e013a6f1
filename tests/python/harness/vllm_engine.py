"""The settings of a small vLLM engine, on the GPU if there is one. Import this before anything of vLLM's."""

import os

import torch

os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # vLLM would otherwise report its use, and find its own address by way of a public one.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}

GPUS = torch.cuda.device_count()
ENGINE_SETTINGS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**22,
    "gpu_memory_utilization": 0.01,
}

if not GPUS:
    from harness import vllm_on_cpu

    ENGINE_SETTINGS |= vllm_on_cpu.ENGINE_SETTINGS
