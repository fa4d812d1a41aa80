"""Single kernels and collectives against published times. Comments say which are not independent."""

import pytest
import torch
import torch.nn.functional as F
from simulated import dry_run

from dryfit.job.devices import CATALOGUE
from dryfit.timing.collectives import collective_seconds, share_taken
from dryfit.timing.kernels import device_seconds
from dryfit.trace.schedule import Kernel

MIB = 2**20


def cross_entropy(empty):
    logits = empty(16384, 131072, dtype=torch.float32)
    F.cross_entropy(logits, torch.empty(16384, dtype=torch.long, device="cuda"))


def rms_norm(empty):
    wide = empty(2048, 32768).float()
    empty(32768) * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).bfloat16()


def rotary_embedding(empty):
    cos, sin = empty(1, 1, 16384, 256), empty(1, 1, 16384, 256)
    for heads in (32, 8):
        waves = empty(1, 16384, heads, 256).transpose(1, 2)
        waves * cos + torch.cat([-waves[..., 128:], waves[..., :128]], -1) * sin


def gated_mlp(empty):
    hidden, up, down = empty(4, 8192, 4096), empty(11008, 4096), empty(4096, 11008)
    F.linear(F.silu(F.linear(hidden, up)) * F.linear(hidden, up), down)


# Forward passes of plain PyTorch in linkedin/Liger-Kernel ead96b61, benchmark/data/all_benchmark_data.csv.
# The first three were seen while the rates of memory-bound kernels were chosen.
@pytest.mark.parametrize(
    ("forward", "milliseconds"),
    [(cross_entropy, 20.726), (rms_norm, 1.919), (rotary_embedding, 3.817), (gated_mlp, 36.291)],
)
def test_layers_on_an_a100(forward, milliseconds):
    def script():
        forward(lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="cuda"))

    assert dry_run(script, gpu="a100-80gb").time.compute_seconds * 1e3 == pytest.approx(milliseconds, rel=0.1)


# OWLv2's profile in AMD-AGI/TraceLens, tests/traces/h100. These were seen while the constants were chosen,
# so they only keep the rules from being lost.
@pytest.mark.parametrize(
    ("call", "microseconds"),
    [
        (lambda empty: empty(16, 5185, 5185).softmax(-1), 2171),
        (lambda empty: empty(16, 5185, 64) @ empty(16, 5185, 64).mT, 1083),
        (lambda empty: torch.cat([empty(1, 1, 1024), empty(1, 1024, 5184).mT], 1), 43.7),
        (lambda empty: F.conv2d(empty(1, 3, 1008, 1008), empty(1024, 3, 14, 14), stride=14), 270.4),
    ],
    ids=["softmax of odd rows", "short product of odd rows", "cat of a transposed part", "patch embedding"],
)
def test_kernels_that_are_far_from_the_peak_on_an_h100(call, microseconds):
    def script():
        call(lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="cuda"))

    assert dry_run(script, gpu="h100-80gb").time.compute_seconds * 1e6 == pytest.approx(microseconds, rel=0.2)


# Forward plus backward TFLOP/s on an H100, from the chart in Dao-AILab/flash-attention's README. Its rates are
# another source's, but the way they fall with length was read from this chart and the A100's.
@pytest.mark.parametrize(
    ("length", "head", "causal", "tflops"),
    [
        (512, 128, True, 163),
        (2048, 128, True, 265),
        (1024, 64, True, 192),
        (512, 64, False, 215),
        (16384, 128, False, 338),
    ],
)
def test_attention_slows_on_short_sequences(length, head, causal, tflops):
    heads = 16384 // length * 2048 // head
    flops = 4 * heads * length**2 * head // (1 + causal)
    passes = {"attention": flops, "attention_backward": flops * 5 // 2}
    kernels = [Kernel(name, "attention", work, dims=(heads, length, length, head)) for name, work in passes.items()]
    seconds = sum(device_seconds(kernel, CATALOGUE["h100-80gb"]) for kernel in kernels)
    assert 3.5 * flops / seconds / 1e12 == pytest.approx(tflops, rel=0.12)


def test_a_last_wave_that_is_not_full_takes_as_long_as_a_full_one():
    def seconds(rows):
        kernel = Kernel("mm", "matmul", 2 * rows * 1536 * 512, dtype="bfloat16", dims=(1, rows, 1536, 512))
        return device_seconds(kernel, CATALOGUE["a100-80gb"])

    # 9 x 12 tiles of 128 fill the A100's 108 multiprocessors once.
    assert seconds(9 * 128 + 8) > 1.3 * seconds(9 * 128) < 1.5 * seconds(8 * 128)


@pytest.mark.parametrize(
    ("gpu", "name", "group", "nbytes", "microseconds", "tolerance"),
    [
        # microsoft/mscclpp 7f3f3669, on 1 and 2 nodes.
        ("a100-80gb", "all_reduce", range(8), 1024 * MIB, 8117, 0.06),
        ("a100-80gb", "all_reduce", range(16), 1024 * MIB, 10953, 0.06),
        ("a100-80gb", "all_to_all", range(16), 1024 * MIB, 26630, 0.1),
        ("a100-80gb", "all_gather", range(16), 1024, 33.74, 0.25),
        ("a100-80gb", "all_reduce", range(0, 16, 8), 1024 * MIB, 57419, 0.2),
        # coreweave/nccl-tests cb865533, on 8 nodes.
        ("h100-80gb", "all_reduce", range(64), 512 * MIB, 2985, 0.06),
        ("h100-80gb", "all_reduce", range(64), 2048 * MIB, 11163, 0.06),
        # microsoft/vidur 7d475133.
        ("h100-80gb", "all_reduce", range(8), 64 * MIB, 322, 0.06),
    ],
)
def test_collectives_within_and_between_nodes(gpu, name, group, nbytes, microseconds, tolerance):
    seconds = collective_seconds(Kernel(name, "collective", nbytes=nbytes, group=group), 0, CATALOGUE[gpu])
    assert seconds * 1e6 == pytest.approx(microseconds, rel=tolerance)


def test_kernels_beside_an_all_gather_lose_what_was_profiled():
    """NVIDIA/nccl issue 1428, on A100s: a product lost 43% of its speed, attention 45%, an elementwise kernel 60%."""
    assert 0.43 < share_taken(205e9, CATALOGUE["a100-80gb"]) < 0.6
