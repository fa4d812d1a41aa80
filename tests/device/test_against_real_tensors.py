"""Simulated memory against real CPU tensors, with the profiler's allocation events as the truth."""

import itertools

import pytest
import torch
from simulated import dry_run
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(width, 4 * width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def train(device, recompute=False, accumulate=1, foreach=False):
    blocks = nn.ModuleList(Block(128) for _ in range(3))
    blocks.to(device)
    optimizer = torch.optim.AdamW(blocks.parameters(), foreach=foreach)
    for _ in range(2):
        for _ in range(accumulate):
            x = torch.randn(512, 128, device=device)
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
            x.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def real_peak(program):
    with profile(profile_memory=True) as profiler:
        program()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"accumulate": 2}, {"foreach": True, "recompute": True}])
def test_live_tensor_bytes_peak_where_real_ones_do(device, options):
    """The model uses only operators whose CUDA and CPU kernels make the same tensors."""
    simulated = dry_run(lambda: train(device, **options), target_device=device).ranks[0]
    assert simulated.peak_requested_bytes == pytest.approx(real_peak(lambda: train("cpu", **options)), rel=0.002)


def test_roles_at_the_peak():
    rank = dry_run(lambda: train("cuda", accumulate=2)).ranks[0]
    weights = sum(parameter.nbytes for parameter in Block(128).parameters()) * 3
    assert (rank.at_peak["parameter"], rank.at_peak["gradient"]) == pytest.approx((weights, weights), rel=0.15)
    assert (rank.at_peak["optimizer"], rank.parameter_bytes) == (2 * weights, weights)
    assert rank.at_peak["activation"] > 3 * 4 * 512 * 512 * 4 * 0.9
