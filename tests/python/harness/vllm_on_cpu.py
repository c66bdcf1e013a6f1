"""Lets a real vLLM engine, from its wheel for CUDA, serve tokens on the CPU.

The engine, the loaders, the layers and the attention metadata are vLLM's own. Its bookkeeping kernels run in
Triton's interpreter. None of its compiled kernels exists here, so a layer that the plug-in leaves alone
fails, or runs in plain PyTorch. Import this module before anything else of vLLM's, in every process.
"""

# ruff: noqa: E402

import itertools
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}

import torch
import vllm.platforms
import vllm.utils.torch_utils
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

# Release 0.26 chooses the CPU only in a build for it.
vllm.platforms.current_platform = CpuPlatform()
vllm.utils.torch_utils.PIN_MEMORY = False
CpuPlatform.import_kernels = classmethod(lambda cls: None)
CpuPlatform.get_attn_backend_cls = classmethod(
    lambda cls, *_, **__: AttentionBackendEnum.FLASH_ATTN.get_path()
)


def _quantize_to_fp8(out, x, scale, *_):
    out.copy_((x.float() / scale).clamp(-448, 448))


def _route(weights, ids, _indices, logits, renormalize, *_, **__):
    scores, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(scores / scores.sum(-1, keepdim=True) if renormalize else scores)
    ids.copy_(chosen)


def _map_slots(query_starts, positions, block_table, slots, block_size):
    for row, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        places = positions[start:end]
        slots[start:end] = block_table[row, places // block_size] * block_size + places % block_size


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.static_scaled_fp8_quant = _quantize_to_fp8
# Release 0.26 needs the rest. It looks the activations up, and never calls them.
torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None
torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
torch.ops._moe_C.topk_softmax = _route

from vllm.config.kernel import KernelConfig
from vllm.model_executor.layers import utils
from vllm.v1.attention.backends import flash_attn
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager


def _keep_weight(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = _keep_weight
topk_topp_sampler.HAS_TRITON = False
flash_attn.flash_attn_supports_sinks = lambda: True


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)


ENGINE_SETTINGS = {
    "worker_cls": f"{__name__}.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False} if hasattr(KernelConfig, "enable_jit_warmup") else {},
}
