"""`simulate`, whose machinery is imported only when it is used."""

from typing import Any


def simulate(
    workload: Any,
    *inputs: Any,
    device: str = "h100",
    kernels: str | None = None,
    steps: int = 1,
    batch: int | None = None,
    size: int | None = None,
    tokens: int | None = None,
) -> dict[str, Any]:
    """Predicts a workload's time with no GPU, and returns what `ridgeline simulate --json` prints.

    Args:
        workload: `"sd15"`, `"sdxl"` or `"llama"`; the path of a file of operations or of a trace; or a
            `torch.nn.Module` or any function of tensors, which is called with `inputs`.
        device: the name or the path of a profile.
        kernels: such as `"vendor"`, the default on an NVIDIA card, `"ridgeline"` or `"roofline"`.
        steps: multiplies the totals.
        batch: like `size`, in pixels, and `tokens`, only for the built-in workloads.
    """
    from ridgeline._cli.tools import simulation, workloads

    loaded = workloads.load(workload, inputs, batch=batch, size=size, tokens=tokens)
    return simulation.simulate(loaded, [str(device)], [] if kernels is None else [kernels], steps)
