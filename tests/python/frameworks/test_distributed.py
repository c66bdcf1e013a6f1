"""The expert-parallel layer and slices of random numbers, on several processes, against one device."""

import datetime

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")
distributed = pytest.importorskip("ridgeline.distributed")

EXPERTS, TOP_K, WIDTH, HIDDEN = 8, 3, 64, 32


def check_one_layer(rank, ranks, device, tokens, dtype, choices):
    torch.manual_seed(0)
    shapes = ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN), (2 * HIDDEN,), (WIDTH,))
    everyone_s = [torch.randn(EXPERTS, *shape).to(device, dtype) / 8 for shape in shapes]
    own = [array.chunk(ranks)[rank] for array in everyone_s]
    torch.manual_seed(1 + rank)
    x, residual = torch.randn(2, tokens, WIDTH).to(device, dtype)
    ids = torch.tensor(choices)[torch.randint(len(choices), (tokens, TOP_K))].to(device)
    weights = torch.rand(tokens, TOP_K).to(device)

    def run(layer, first, second, b_gate_up, b_down):
        return layer(
            x,
            rl.quantize(first, "mxfp4"),
            second,
            ids,
            weights,
            b_gate_up=b_gate_up,
            b_down=b_down,
            activation=rl.SwiGLU(),
            gate_layout="interleaved",
            residual=residual,
        )

    got = run(distributed.moe, *own)
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, run(rl.moe, *everyone_s), atol=tolerance, rtol=tolerance)
    assert torch.equal(got, run(distributed.moe, *own))


def check_failures_reach_every_rank(rank, ranks, device):
    x, first, second = (torch.ones(shape, device=device) for shape in ((2, 4), (1, 2, 4), (1, 4, 1)))
    ids, weights = torch.zeros(2, 1, dtype=torch.int32, device=device), torch.ones(2, 1, device=device)
    for arguments, message in [
        ((x, first, second, ids + ranks, weights), f"an id that is not from -1 to {ranks - 1}"),
        ((x, first, first, ids, weights), "w_down has shape"),
        ((x, first, second, ids[:1], weights), "expert_ids has shape"),
        ((x.tolist(), first, second, ids, weights), "x is of type list"),
    ]:
        bad_input = TypeError if "of type" in message else ValueError
        error, text = (bad_input, message) if rank == 0 else (RuntimeError, "rank 0 was given bad input")
        with pytest.raises(error, match=text):
            distributed.moe(*(arguments if rank == 0 else (x, first, second, ids, weights)))


def check_random_slices(rank, ranks, device):
    key = rl.random.key(3, "threefry_legacy", like=torch.empty(0, device=device))
    whole = torch.empty(ranks * 5, 7, device=device)
    own = rl.random.normal(key, (5, 7), start=rank * 35, total=whole.numel())
    torch.distributed.all_gather(list(whole.chunk(ranks)), own)
    assert torch.equal(whole, rl.random.normal(key, whole.shape))


def work(rank, ranks, backend, rendezvous):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    torch.distributed.init_process_group(
        backend, f"file://{rendezvous}", datetime.timedelta(seconds=120), ranks, rank
    )
    try:
        check_random_slices(rank, ranks, device)
        check_failures_reach_every_rank(rank, ranks, device)
        for dtype in (torch.float32, torch.bfloat16):
            check_one_layer(rank, ranks, device, 20 + 7 * rank, dtype, range(-1, EXPERTS))
        check_one_layer(rank, ranks, device, 9 * rank, torch.float32, [EXPERTS - 1])
        check_one_layer(rank, ranks, device, 5, torch.float32, [-1])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "ranks"), [("gloo", 2), ("gloo", 4), pytest.param("nccl", 0, marks=pytest.mark.gpu)]
)
def test_ranks_give_the_single_device_result(backend, ranks, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    ranks = ranks or min(2, torch.cuda.device_count())
    torch.multiprocessing.spawn(work, (ranks, backend, tmp_path / "rendezvous"), ranks)
