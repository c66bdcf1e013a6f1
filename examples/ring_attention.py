"""Causal attention over a sequence that is split among processes, checked against attention over all of it.

Run it with `torchrun --nproc-per-node 4 examples/ring_attention.py`. With `--device cuda`, each process
takes a GPU. Keys and values travel round a ring, and each process merges what its queries make of them.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist

import ridgeline as rl


def ring_attention(q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    """Process r holds the rth part of the sequence. `kv` is its keys and values, stacked."""
    rank, size = dist.get_rank(), dist.get_world_size()
    # The running result is in float32, so that it is rounded only once. It starts with no keys.
    result = q.new_zeros((*q.shape[:-1], kv.shape[-1]), dtype=torch.float32)
    lse = torch.full_like(result[..., 0], -torch.inf)
    for step in range(size):
        # The next part arrives while this one is used.
        arriving = torch.empty_like(kv)
        transfers = [
            dist.P2POp(dist.isend, kv, (rank + 1) % size),
            dist.P2POp(dist.irecv, arriving, (rank - 1) % size),
        ]
        requests = dist.batch_isend_irecv(transfers) if step + 1 < size else []
        # This is the part of process rank - step. Parts that have come round from the end are hidden.
        if step <= rank:
            part, part_lse = rl.attention(q, kv[0], kv[1], is_causal=step == 0, return_lse=True)
            result, lse = rl.merge_attention(result, lse, part, part_lse, out=result)
        for request in requests:
            request.wait()
        kv = arriving
    return result.to(q.dtype)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, default=512, help="in each process")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this program with torchrun")
    if arguments.tokens < 1:
        parser.error("--tokens must be positive")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    # Every process samples the whole sequence, so that it can check its part.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 8, size * arguments.tokens, 128).to(arguments.device, torch.bfloat16)
    own = whole.chunk(size, -2)[rank]
    got = ring_attention(own[0], own[1:].contiguous())
    expected = torch.nn.functional.scaled_dot_product_attention(*whole.float(), is_causal=True).chunk(
        size, -2
    )[rank]
    error = (got - expected).norm() / expected.norm()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"{size * arguments.tokens} tokens in {size} processes: relative error {float(error):.1e}")
    dist.destroy_process_group()
    return 0 if error < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
