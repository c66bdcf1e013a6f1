"""A module that DTensor splits between two processes runs on our kernels."""

import copy

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")

from harness.compiled import assert_close, calls_in, compiled  # noqa: E402

pytestmark = pytest.mark.slow

nn, F = torch.nn, torch.nn.functional


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


@torch.no_grad()
def run_rank(rank, store):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, x = Layer(), torch.randn(2, 5, 32)
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")} | {
        name: RowwiseParallel() for name in ("out", "down")
    }
    split = parallelize_module(copy.deepcopy(whole), torch.distributed.init_device_mesh("cpu", (2,)), plan)
    for settings in ({"freeze": True}, {"inductor": True}):
        ours = compiled(split, **settings)
        for _ in range(2):
            assert_close(ours(x), whole(x))
            for model in (whole, split):
                model.up.weight.mul_(1.5)
        report = rl.compile_report(ours, x)
        calls = calls_in(report)
        assert (calls.get("LINEAR", 0) + 2 * calls.get("MLP", 0), calls["ATTENTION"]) == (6, 1), calls
        assert bool(report.not_fused) != ("inductor" in settings), report
    torch.distributed.destroy_process_group()


def test_two_gloo_ranks(tmp_path):
    ranks = torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), 2, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]
