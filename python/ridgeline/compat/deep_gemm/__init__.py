"""DeepGEMM's GEMMs, for PyTorch tensors on any device. docs/deep_gemm.md lists what is covered."""

from ridgeline.compat.deep_gemm import _uncovered
from ridgeline.compat.deep_gemm import mega as mega
from ridgeline.compat.deep_gemm import testing as testing
from ridgeline.compat.deep_gemm import utils as utils
from ridgeline.compat.deep_gemm._einsum import *  # noqa: F403
from ridgeline.compat.deep_gemm._indexer import *  # noqa: F403
from ridgeline.compat.deep_gemm._k_grouped import *  # noqa: F403
from ridgeline.compat.deep_gemm._m_grouped import *  # noqa: F403
from ridgeline.compat.deep_gemm._prenorm import *  # noqa: F403
from ridgeline.compat.deep_gemm._products import *  # noqa: F403
from ridgeline.compat.deep_gemm._settings import *  # noqa: F403
from ridgeline.compat.deep_gemm.utils import *  # noqa: F403

# The release whose interface this follows, with the later names and keywords that vLLM and SGLang use.
__version__ = "2.6.1"

# A name that an engine probes to choose a path must stay absent, so that it takes its fallback. Among those
# are fp8_mega_moe, mega_moe_pre_dispatch_sm90, mega_mhc, localize and the sparse MQA logits.
__getattr__ = _uncovered.module_getattr(
    "deep_gemm",
    (
        *mega._FUNCTIONS,
        "bf16_mega_gate",
        "relayout_fp4_weights_for_sm90_mega_moe",
        "requantize_fp8_weights_for_sm90_mega_moe",
        "transform_fp4_sf_for_sm90_mega_moe",
        "transform_fp8_block_sf_for_sm90_mega_moe",
        "init_dist",
        "uneven_all_gather",
    ),
)
