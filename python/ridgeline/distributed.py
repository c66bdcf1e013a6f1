"""A mixture-of-experts layer whose experts are spread over the ranks of a `torch.distributed` group."""

from typing import Any

import torch
import torch.distributed as dist

from ridgeline._operations import Activation, GateLayout
from ridgeline._ops import grouped as _grouped
from ridgeline._ops.schema import Array
from ridgeline._quantized import FloatFormat

__all__ = ["moe"]

# A rank whose input is bad sends this instead of a token count, so that no other rank waits for it.
_FAILED = -1


def moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    b_gate_up: Array | None = None,
    b_down: Array | None = None,
    activation: Activation | None = "swiglu",
    gate_layout: GateLayout = "first",
    quantize_input: FloatFormat | None = None,
    residual: Array | None = None,
    group: Any = None,
) -> Array:
    """`ridgeline.moe` for this rank's tokens. Every rank of the group must call it, with the same settings.

    All ranks have equally many experts: rank r has those from `r * experts` on. A token goes once to
    each rank that has any of its experts. The host waits once, to learn how many tokens will come.

    Args:
        x: this rank's tokens, as a plain tensor `[tokens, H]`. There may be none.
        w_gate_up, w_down, b_gate_up, b_down: the weights and biases of this rank's experts.
        expert_ids: indices among all ranks' experts, or -1. Any other id makes every rank raise.
        group: a process group; by default, all processes.
    """

    def local_layer(*tokens: Array, residual: Array | None = None) -> Array:
        return _grouped.moe(
            tokens[0],
            w_gate_up,
            w_down,
            *tokens[1:],
            b_gate_up=b_gate_up,
            b_down=b_down,
            activation=activation,
            gate_layout=gate_layout,
            quantize_input=quantize_input,
            residual=residual,
        )

    ranks = dist.get_world_size(group)
    try:
        if not isinstance(x, torch.Tensor):
            kind = type(x).__name__
            raise TypeError(f"distributed.moe: x is of type {kind}, but must be a plain torch tensor")
        _check_tokens(x, expert_ids, expert_weights, residual)
        # A call with no tokens only validates the other arguments.
        if local_layer(x[:0], expert_ids[:0], expert_weights[:0]).requires_grad:
            raise RuntimeError(
                "distributed.moe: an argument requires grad, but this operation has no gradient"
            )
    except (TypeError, ValueError, RuntimeError):
        # The other ranks must hear of it, on a device that the group can use.
        tensors = (each for each in (x, expert_ids, expert_weights) if isinstance(each, torch.Tensor))
        device = next((tensor.device for tensor in tensors), None)
        _exchange_counts(torch.full((ranks,), _FAILED, device=device), group)
        raise

    experts = w_down.shape[0]
    owners = expert_ids.div(max(experts, 1), rounding_mode="floor")
    goes_to = (owners == torch.arange(ranks, device=x.device)[:, None, None]).any(-1)
    bad = ((expert_ids < -1) | (expert_ids >= ranks * experts)).any()
    sent, received = _exchange_counts(torch.where(bad, _FAILED, goes_to.sum(1)), group)
    if _FAILED in sent:
        raise ValueError(
            f"distributed.moe: expert_ids has an id that is not from -1 to {ranks * experts - 1}"
        )
    if _FAILED in received:
        raise RuntimeError(f"distributed.moe: rank {received.index(_FAILED)} was given bad input")

    # List the (rank, token) pairs in order of rank. `nonzero` would synchronise with the host a second time.
    pairs = goes_to.flatten().argsort(descending=True, stable=True)[: sum(sent)]
    destinations, tokens = pairs // max(len(x), 1), pairs % max(len(x), 1)
    local_ids = torch.where(owners[tokens] == destinations[:, None], expert_ids[tokens] % max(experts, 1), -1)
    outgoing = (x[tokens], local_ids.int(), expert_weights[tokens].float())
    outputs = local_layer(*(_exchange(rows, sent, received, group) for rows in outgoing))

    total = torch.zeros_like(x, dtype=torch.float32)
    # A token comes back at most once from each rank, so the order of its additions is deterministic.
    returned = _exchange(outputs, received, sent, group)
    for rows, parts in zip(tokens.split(sent), returned.split(sent), strict=True):
        total.index_add_(0, rows, parts.float())
    return (total if residual is None else total + residual).to(outputs.dtype)


def _check_tokens(x: Array, expert_ids: Any, expert_weights: Any, residual: Any) -> None:
    for name, tensor in (("x", x), ("expert_ids", expert_ids), ("expert_weights", expert_weights)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"distributed.moe: {name} is of type {type(tensor).__name__}, but must be a tensor"
            )
        if tensor.ndim != 2 or len(tensor) != len(x):
            raise ValueError(
                f"distributed.moe: {name} has shape {list(tensor.shape)}, but needs two axes and a row for "
                "each token"
            )
    if residual is not None and not (
        isinstance(residual, torch.Tensor) and (residual.shape, residual.device) == (x.shape, x.device)
    ):
        raise ValueError(f"distributed.moe: residual must be a tensor of shape {list(x.shape)} on {x.device}")


def _exchange_counts(counts: Array, group: Any) -> tuple[list[int], list[int]]:
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=group)
    sent, received = torch.stack((counts, incoming)).tolist()
    return sent, received


def _exchange(rows: Array, sent: list[int], received: list[int], group: Any) -> Array:
    incoming = rows.new_empty((sum(received), rows.shape[1]))
    dist.all_to_all_single(incoming, rows.contiguous(), received, sent, group=group)
    return incoming
