"""From a script to its kernels and its time."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from simulated import MIB, dry_run
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dryfit.job.devices import CATALOGUE
from dryfit.reports.time_left_out import ALWAYS


@pytest.mark.parametrize(("size", "blocks"), [(64, 2), (8192, 20)])
def test_a_block_given_to_record_stream_is_free_once_that_stream_has_caught_up(size, blocks):
    """A small product ends before the host issues the next. Large ones pile up, each holding a block."""

    def script():
        side, matrix = torch.cuda.Stream(), torch.empty(size, size, device="cuda", dtype=torch.bfloat16)
        result = matrix @ matrix
        torch.cuda.synchronize()
        before = torch.cuda.memory_reserved()
        for _ in range(20):
            with torch.cuda.stream(side):
                batch = torch.zeros(16 * MIB, dtype=torch.uint8, device="cuda")
            torch.mm(matrix, matrix, out=result)
            batch.record_stream(torch.cuda.current_stream())
            del batch
        assert torch.cuda.memory_reserved() - before == blocks * 16 * MIB

    dry_run(script)


def train(model, batch, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(batch).sum().backward()
        optimizer.step()


def test_the_models_arithmetic_is_what_pytorch_counts_and_leaves_out_recomputation():
    def build():
        return nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(2), nn.Linear(900, 64), nn.GELU(), nn.Linear(64, 32))

    class Recomputing(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build()

        def forward(self, batch):
            return torch.utils.checkpoint.checkpoint(self.inner, batch, use_reentrant=False)

    with FlopCounterMode(display=False) as counter:
        build()(torch.ones(4, 8, 32, 32, requires_grad=True)).sum().backward()
    for model in (build, Recomputing):
        time = dry_run(lambda model=model: train(model().cuda(), torch.ones(4, 8, 32, 32).cuda().requires_grad_())).time
        assert time.mfu * time.step_seconds * 989e12 == pytest.approx(counter.get_total_flops())


def test_tf32_odd_rows_and_the_causal_mask_change_the_time():
    def seconds(work, dtype=torch.bfloat16, tf32=False):
        def script():
            torch.backends.cuda.matmul.allow_tf32 = tf32
            work(lambda *shape: torch.empty(shape, dtype=dtype, device="cuda"))

        return dry_run(script).time.compute_seconds

    def product(columns):
        return lambda empty: empty(8192, 8192) @ empty(8192, columns)

    def attention(causal):
        return lambda empty: F.scaled_dot_product_attention(*[empty(2, 16, 8192, 128)] * 3, is_causal=causal)

    # An H100 does about 52 TFLOP/s in float32, 372 in TF32, 700 in bfloat16, and under 100 if its rows are odd.
    flops = 2 * 8192**3
    assert flops / seconds(product(8192), torch.float32) == pytest.approx(52e12, rel=0.05)
    assert flops / seconds(product(8192), torch.float32, tf32=True) == pytest.approx(372e12, rel=0.05)
    assert 6 < seconds(product(8191)) / seconds(product(8192)) < 8
    assert seconds(product(8192)) < seconds(product(8184)) < seconds(product(8190)) < seconds(product(8191))
    assert 1.8 < seconds(attention(False)) / seconds(attention(True)) < 2


def test_the_passes_that_aten_makes_inside_an_operator_take_time():
    def passes(work):
        """Over one tensor of 1 GiB, on a card whose memory is the only limit."""

        def script():
            work(torch.empty(512, 64, 128, 128, dtype=torch.float16, device="cuda"))

        return dry_run(script, gpu="l4").time.compute_seconds * CATALOGUE["l4"].rates.memory_gbps * 1e9 / 2**30

    def mix(images, bias=False):
        return nn.Conv2d(64, 64, 1, bias=bias, device="cuda", dtype=torch.float16)(images)

    def normalize(images, training):
        return F.batch_norm(images, *torch.ones(2, 64, device="cuda"), training=training)

    assert passes(lambda images: images.softmax(-1)) == pytest.approx(2, rel=0.1)
    assert passes(lambda images: images.transpose(1, 2).softmax(-1)) == pytest.approx(4, rel=0.1)  # made contiguous
    assert passes(lambda images: mix(images, bias=True)) - passes(mix) == pytest.approx(2, rel=0.1)
    assert passes(lambda images: normalize(images, False)) == pytest.approx(2, rel=0.1)
    assert passes(lambda images: normalize(images, True)) == pytest.approx(3, rel=0.1)  # the statistics first


def test_small_dtensor_operators_keep_the_device_waiting_for_the_host():
    def seconds(split):
        def script():
            from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

            dist.init_process_group("nccl")
            model = nn.Linear(64, 64).cuda()
            if split:
                parallelize_module(model, dist.init_device_mesh("cuda", (2,)), ColwiseParallel())
            train(model, torch.ones(2, 8, 64, device="cuda"))

        return dry_run(script, world=2, ranks=[0]).time.host_seconds

    # On a CPU, a Llama layer's forward and backward passes take the host ten times as long with DTensor's plan.
    assert 3 < seconds(True) / seconds(False) < 15


def test_ddp_hides_all_but_its_last_bucket_and_counts_every_ranks_tokens():
    def script():
        dist.init_process_group("nccl")
        layers = [nn.Embedding(4096, 4096), *(nn.Linear(4096, 4096, bias=False) for _ in range(8))]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda().bfloat16())
        train(model, torch.zeros(8, 4096, dtype=torch.long, device="cuda"))

    time = dry_run(script, world=8, ranks=[0]).time
    assert time.tokens_per_step == 8 * 8 * 4096
    # nccl-tests: an all-reduce of 32 MiB among 8 H100 takes about 190 us.
    assert time.communication_seconds == pytest.approx(190e-6, rel=0.3)
    assert time.hidden_communication_seconds == pytest.approx(8 * 190e-6, rel=0.15)


def test_arithmetic_that_is_not_timed_is_named():
    def left_out(work):
        def script():
            model = nn.Linear(1024, 1024).cuda()
            model.register_forward_hook(lambda module, given, output: work(output.detach()) and None)
            train(model, torch.ones(1024, 1024, device="cuda"))

        return " ".join(dry_run(script).time.left_out)

    def own_operator(matrix):
        from dryfit.hooks import record_kernel

        record_kernel("selective_scan", [matrix], [matrix])

    assert "arithmetic" not in left_out(lambda matrix: [matrix.norm(), matrix.softmax(-1), matrix[0].sort()])
    assert "(linalg_eigh, sort)" in left_out(lambda matrix: [torch.linalg.eigh(matrix[:64, :64]), matrix.sort()])
    assert "(selective_scan)" in left_out(own_operator)


@pytest.mark.parametrize(
    ("gpu", "world", "guess"),
    [
        ("h100-80gb", 8, None),
        ("rtx-4090", 2, None),
        ("rtx-4090", 8, "more than 2 devices"),
        ("a100-80gb", 16, "22.1 GB/s"),
        ({"memory": "48GiB", "half_tflops": 362, "memory_gbps": 864}, 2, "scaled from another's"),
    ],
)
def test_hardware_that_is_only_assumed_is_named(gpu, world, guess):
    def script():
        dist.init_process_group("nccl")
        train(nn.parallel.DistributedDataParallel(nn.Linear(64, 64).cuda()), torch.ones(8, 64, device="cuda"))

    others = [each for each in dry_run(script, world, gpu=gpu, ranks=[0]).time.left_out if each not in ALWAYS]
    assert [guess in each for each in others] == ([True] if guess else [])


def test_a_device_without_rates_gets_no_time_and_says_how_to_supply_them():
    def script():
        train(nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda"))

    card = {"name": "my-card", "memory": "48GiB", "capability": 8.9}
    run = dry_run(script, gpu=card)
    assert run.step_seconds is None and "my-card has no rates" in run.time_note and "calibrate" in run.time_note
    assert dry_run(script, gpu={**card, "half_tflops": 362, "memory_gbps": 864}).step_seconds > 0
