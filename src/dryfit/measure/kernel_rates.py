"""Times single kernels on a real device, in the way that a device file's ``rates`` define."""

import contextlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_HEADS, _HEAD_SIZE = 32, 128
_BACKWARD_FLOPS = 2.5  # times the forward pass's
_SMALL_KERNELS = 200


@dataclass(frozen=True)
class Sizes:
    side: int  # of the matrices, and the tokens of attention
    buffer_bytes: int
    seconds: float  # for each product: long enough for the card to reach its power limit


FULL = Sizes(8192, 2**30, 2.0)
# A CPU would take an hour over the full sizes, and stands for no card anyway.
SMALL = Sizes(128, 2**20, 0.02)


class Bench:
    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self.device, self.sizes = device, sizes

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def timed(self, work: Callable[[], Any], repeats: int) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / repeats

    def seconds(self, work: Callable[[], Any], share: float = 0.25) -> float:
        """For one call, in a loop that lasts for this share of the sizes' time. The first call may load or tune."""
        self.timed(work, 1)
        return self.timed(work, max(int(self.sizes.seconds * share / self.timed(work, 2)), 2))

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        # Zeros would draw less power, and so run faster.
        return torch.randn(*shape, device=self.device, dtype=torch.float32 if dtype.itemsize == 1 else dtype).to(dtype)


def measure_rates(bench: Bench) -> dict[str, Any]:
    """What the device lacks is left out."""
    elements = bench.sizes.buffer_bytes // 2
    dense = bench.random(elements // 1024, 1024)
    # Single bytes, so that a card with slow memory is still bound by locating its elements.
    narrow, row = (torch.ones(shape, device=bench.device, dtype=torch.uint8) for shape in (dense.shape, 1024))
    rates = {
        "matmul_tflops": _matmul_rates(bench),
        "attention_tflops": _attention_rates(bench) or None,
        "memory_gbps": 2 * dense.nbytes / bench.seconds(dense.neg_) / 1e9,
        "strided_gelements": elements / bench.seconds(lambda: narrow.mul_(row)) / 1e9,
        "launch_us": _launch_seconds(bench) * 1e6,
    }
    if bench.device.type == "cuda":
        pinned = torch.empty_like(dense, device="cpu", pin_memory=True)
        rates["host_gbps"] = dense.nbytes / bench.seconds(lambda: dense.copy_(pinned, non_blocking=True)) / 1e9
        rates["kernel_us"] = _smallest_kernel_seconds(bench) * 1e6
    return rates


def _matmul_rates(bench: Bench) -> dict[str, float]:
    side, is_cuda = bench.sizes.side, bench.device.type == "cuda"
    capability = torch.cuda.get_device_capability() if is_cuda else (0, 0)
    half = torch.float16 if is_cuda and capability < (8, 0) else torch.bfloat16

    def tflops(size: int, dtype: torch.dtype, multiply: Callable[..., Any] = torch.mm) -> float:
        left, right = bench.random(size, size, dtype=dtype), bench.random(size, size, dtype=dtype).t()
        return 2 * size**3 / bench.seconds(lambda: multiply(left, right), share=1) / 1e12

    rates = {"half": tflops(side, half), "half_unaligned": tflops(side - 1, half)}
    rates |= {"float32": tflops(side, torch.float32), "float64": tflops(side, torch.float64)}
    if capability >= (8, 0):
        torch.set_float32_matmul_precision("high")
        rates["tf32"] = tflops(side, torch.float32)
        torch.set_float32_matmul_precision("highest")
    if capability >= (8, 9):
        one = torch.ones((), device=bench.device)
        rates["float8"] = tflops(
            side, torch.float8_e4m3fn, lambda *pair: torch._scaled_mm(*pair, one, one, out_dtype=half)
        )
    return rates


def _attention_rates(bench: Bench) -> dict[str, dict[str, float]]:
    inputs = [bench.random(1, _HEADS, bench.sizes.side, _HEAD_SIZE).requires_grad_() for _ in range(3)]
    flops = 2 * _HEADS * bench.sizes.side**2 * _HEAD_SIZE  # Causal attention computes half of two products.

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(*inputs, is_causal=True)

    def passes() -> dict[str, float]:
        output = attend()
        gradient = torch.randn_like(output)
        backward = bench.seconds(lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True))
        return {"forward": flops / bench.seconds(attend) / 1e12, "backward": _BACKWARD_FLOPS * flops / backward / 1e12}

    rates = {}
    for name, backend in _ATTENTION.items():
        # PyTorch raises a RuntimeError where it has no such kernel for the device.
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            rates[name] = passes()
    return rates


def _launch_seconds(bench: Bench) -> float:
    """The host's time for each operator of a model that is too small to keep the device busy."""
    layers = 20
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False, device=bench.device) for _ in range(layers)))
    rows = bench.random(8, 8, dtype=torch.float32).requires_grad_()
    seconds = bench.seconds(lambda: torch.autograd.grad(model(rows), [rows, *model.parameters()], rows))
    return seconds / (3 * layers)  # one product in forward, and two in backward


def _smallest_kernel_seconds(bench: Bench) -> float:
    """The kernels queue up behind a long one, so that the host's pace does not show."""
    tiny, large = bench.random(1), bench.random(bench.sizes.side, bench.sizes.side, dtype=torch.float32)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    tiny.neg_()
    torch.mm(large, large)
    start.record()
    for _ in range(_SMALL_KERNELS):
        tiny.neg_()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _SMALL_KERNELS
