"""Every schema's operators pass PyTorch's own checks: of aliasing, autograd, fake tensors and compilation."""

import functools

import pytest

import ridgeline as rl
from harness.calls import CALLS, operands_of
from ridgeline._ops.schema import SCHEMAS

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ridgeline._frameworks.torch import arguments, registration  # noqa: E402
from ridgeline._frameworks.webgpu import array as webgpu  # noqa: E402
from ridgeline._quantized import wrapped  # noqa: E402
from ridgeline.compat import deep_gemm  # noqa: E402


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "ridgeline":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def call_everything(device):
    for name, (function, _) in CALLS.items():
        function(*(torch.tensor(operand, device=device) for operand in operands_of(name)))
    x = torch.randn(128, 128, device=device, dtype=torch.bfloat16)
    rl.attention(*[x.view(2, 32, 4, 64).transpose(1, 2)] * 3)
    rl.rms_norm(x, residual=x.float(), out_format="mxfp4")
    rl.prepare(x.new_ones(64, 64, 3, 3), "conv2d")
    rl.sum(x)
    heads, slots = x[:2].view(2, 2, 64), torch.tensor([1, 0], device=device)
    rl.rope_and_cache(
        heads, heads, heads, x[:, :32], x[:, :32], slots, *(x.new_zeros(1, 2, 2, 64) for _ in range(2)), slots
    )
    rl.attention_decode(
        heads, heads, heads, *(x.new_zeros(2, 2, 2, 64) for _ in range(2)), slots[:, None], slots
    )
    counts = torch.tensor([128], device=device, dtype=torch.int32)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(x[None], x[None], torch.empty_like(x[None]), counts, 128)
    key = rl.random.key(1, like=x)
    rl.random.fold_in(rl.random.split(key)[0], 3)
    for sample in (rl.random.bits, rl.random.uniform, rl.random.normal, rl.random.normal_sum):
        sample(key, (3, 5))
    rl.random.bernoulli(key, 0.5, (3, 5))
    if device == "cpu":
        webgpu.pointwise("add", x, x, out=torch.empty_like(x))
        webgpu.softmax(x)


def in_both_forms(operation, operator, flat):
    """Makes a recorded call again, with `out` and, if the operation can allocate its result, without."""
    schema, out = SCHEMAS[operation], None
    if operator.__name__.startswith(f"{schema.name}_out"):
        out, flat = arguments.gather(flat, bool(schema.results[0].format_attribute))
    inputs, attributes, options = arguments.unflatten_call(schema, flat)
    if not any(result.required for result in schema.results):
        results = registration.call_operator(operation, inputs, None, attributes, options)
        out = wrapped(results[0] if type(results) is list else results)
    if schema.results:
        registration.call_operator(operation, inputs, out, attributes, options)


@functools.cache
def calls_of_everything(device):
    with Recorder() as recorder:
        call_everything(device)
    return recorder.calls


def as_bytes(value):
    """opcheck compares a call's arguments with their copies, which PyTorch cannot do for FP8."""
    is_float8 = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1
    return value.view(torch.uint8) if is_float8 else value


@pytest.mark.parametrize("operation", range(len(SCHEMAS)), ids=[schema.name for schema in SCHEMAS])
def test_opcheck(device, operation):
    name, calls = SCHEMAS[operation].name, calls_of_everything(device)
    if device == "cuda" and name in ("pointwise", "softmax"):
        pytest.skip("only the CPU and WebGPU have it")
    with Recorder() as recorder:
        for operator, flat in calls:
            if operator.__name__ in (f"{name}.default", f"{name}_out.default"):
                in_both_forms(operation, operator, flat)
    registered = {each for each in (name, f"{name}_out") if hasattr(torch.ops.ridgeline, each)}
    assert {operator.__name__.partition(".")[0] for operator, _ in recorder.calls} == registered != set()
    for operator, flat in recorder.calls:
        torch.library.opcheck(operator, tuple(map(as_bytes, flat)))


@pytest.mark.parametrize("name", ["linear", "matmul", "addmm"])
def test_opcheck_with_gradients(device, name):
    operands = [torch.tensor(operand, device=device).float() for operand in operands_of(name)]
    with Recorder() as recorder:
        CALLS[name][0](*operands)
    ((operator, flat),) = recorder.calls
    torch.library.opcheck(
        operator, [value.requires_grad_() if isinstance(value, torch.Tensor) else value for value in flat]
    )


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_out_with_and_without_a_second_result_compiles(device, backend_name):
    def attend(q, out, other_out):
        rl.attention(q, q, q, out=out)
        return rl.attention(q, q, 2 * q, out=other_out, return_lse=True)[1]

    q = torch.randn(2, 2, 9, 16, device=device)
    outs, expected_outs = torch.zeros(2, *q.shape, device=device), torch.zeros(2, *q.shape, device=device)
    outs = [out.clone() for out in outs]
    lse = torch.compile(attend, backend=backend_name, fullgraph=True, dynamic=True)(q, *outs)
    assert torch.equal(lse, attend(q, *expected_outs))
    assert torch.equal(torch.stack(outs), expected_outs)
