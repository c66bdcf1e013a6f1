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
    from_measured: bool = False,
    **keyword_inputs: Any,
) -> dict[str, Any]:
    """Predicts a workload's time with no GPU, and returns what `ridgeline simulate --json` prints.

    Args:
        workload: a built-in one, such as `"sdxl"`; the path of a file of operations or of a trace; or a
            `torch.nn.Module` or any function of tensors, which is called with `inputs` and `keyword_inputs`.
        device: the name or the path of a profile.
        kernels: such as `"vendor"`, the default on an NVIDIA card, `"ridgeline"` or `"roofline"`.
        steps: multiplies the totals.
        batch: like `size`, in pixels, and `tokens`, only for the built-in workloads.
        from_measured: for a trace, scales each operation's measured time instead of predicting it afresh.
    """
    from ridgeline._cli.tools import simulation, workloads

    loaded = workloads.load(workload, inputs, keyword_inputs, batch=batch, size=size, tokens=tokens)
    return simulation.simulate(
        loaded, [str(device)], [] if kernels is None else [kernels], steps, from_measured
    )
