"""The CPU kernels' temporaries, against the profiler's allocation events on real tensors."""

import itertools

import pytest
import torch

SETUP = """
import torch, torch.nn.functional as F
x = torch.randn(4, 256, 512, requires_grad=True)
ids, mask = torch.ones(256, 4, dtype=torch.long), torch.ones(4, 256, 512, dtype=torch.bool)
"""
CALLS = [
    "x * mask",
    "(x > 0).sum(-1)",
    "x.transpose(1, 2).softmax(-1)",
    "x.softmax(-1).backward(torch.ones(4, 512, 256).transpose(1, 2))",
    "F.layer_norm(x.transpose(1, 2), [256]).sum().backward()",
    "F.embedding(ids, torch.ones(8, 512, requires_grad=True)).backward(x.detach().transpose(0, 1))",
    "F.scaled_dot_product_attention(*[x.view(4, 4, 256, 128)] * 3).sum().backward()",
    "x[0, ::2, ::2] @ x[1]",
]


@pytest.mark.parametrize("call", CALLS)
def test_the_peak_is_the_real_one(dry_run, call):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        exec(SETUP + call, {})
    torch.set_num_threads(threads)
    events = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events())
    real = max(itertools.accumulate(nbytes for _, nbytes in events))
    assert dry_run(SETUP + call, target_device="cpu").peak_allocated_bytes == pytest.approx(real, rel=0.01)
