"""How long one kernel takes on a device, from its work. docs/step-time.md gives the source of each constant."""

import math
from functools import cache

from dryfit.job.devices import DeviceSpec
from dryfit.timing.streaming import streaming_seconds
from dryfit.trace.schedule import Kernel

MICROSECOND = 1e-6
# The shapes at which a device's rates are stated.
_REFERENCE_PRODUCT = (1, 8192, 8192, 8192)
_REFERENCE_KEYS, _REFERENCE_BLOCKS = 4096, 2048  # causal attention with 32 heads in all, over 8,192 tokens

# A thread block computes one tile of a product. Rows, columns, and its rate against the best tile's.
_TILES = ((128, 128, 1.0), (128, 64, 0.9), (64, 128, 0.9), (64, 64, 0.4))
# What a block spends outside its main loop, as steps along K: on any tile, and more when K is split among blocks.
_TILE_SETUP, _SPLIT_SETUP = 160, 650
# Those take a fixed time, so a slower kernel loses fewer steps: in proportion below this rate, down to a fifth.
_SETUP_FLOPS_PER_MULTIPROCESSOR, _LEAST_SETUP = 2.3e12, 0.2
_SPLITS = (1, 2, 4, 8, 16)
# Where rows start only at multiples of 4 or 8 bytes, against the rate with odd rows; of 16, against the full rate.
_NARROW_LOADS, _SPLIT_SECTORS = 1.9, 0.9

# The same for a block of queries in attention, as keys. Under a mask, the block on the diagonal is half wasted.
_QUERY_BLOCK, _QUERY_SETUP, _DIAGONAL_KEYS = 128, 185, 64
_OTHER_HEAD_SIZES = 0.88  # their rate against that of 128
_DROPOUT_FEATURES = 16  # drawing a random number for a score costs as much as this many more features in a head
# Kernels without rates of their own run like these.
_ATTENTION_LIKE = {"flash3": "cudnn", "flash4": "cudnn"}

HOST_MEMORY_GBPS = 25  # one rank's share of its host's memory bandwidth; not measured
# The host's time for one launch, against that of an eager operator.
_HOST_SHARES = {"eager": 1.0, "compiled": 0.5, "graph": 0.0}
_COLLECTIVE_HOST_SHARE = 4.0
_LISTED_TENSOR_HOST_SHARE = 0.05
# Python around the operators, likewise. FSDP2's hooks are charged to the copy that each makes once.
_PYTHON_HOST_SHARES = {
    "DTensor": 3.3,
    "selective checkpointing": 1.6,
    "aten.split_with_sizes_copy.out": 23.0,
    "aten._chunk_cat.out": 23.0,
}


def device_seconds(kernel: Kernel, device: DeviceSpec) -> float:
    """For any kernel but a collective, with the device to itself."""
    rates = device.rates
    assert rates and rates.memory_gbps and rates.host_gbps and rates.strided_gelements
    if kernel.kind in ("to_host", "to_device"):
        seconds = kernel.nbytes / (rates.host_gbps * 1e9)
    elif kernel.flops:
        arithmetic = _attention_seconds if kernel.kind == "attention" else _product_seconds
        # Loads hide behind arithmetic only in part where the two take about as long.
        seconds = math.hypot(kernel.nbytes / (rates.memory_gbps * 1e9), arithmetic(kernel, device))
    else:
        seconds = streaming_seconds(kernel, rates.memory_gbps, rates.strided_gelements)
    return (rates.kernel_us or 0) * MICROSECOND + seconds


def host_seconds(kernel: Kernel, device: DeviceSpec) -> float:
    """What the host spends on issuing a kernel, or on running one of its own."""
    assert device.rates
    if kernel.kind == "host" and kernel.variant != "python":
        return kernel.nbytes / (HOST_MEMORY_GBPS * 1e9)
    share = _COLLECTIVE_HOST_SHARE if kernel.kind == "collective" else _PYTHON_HOST_SHARES.get(kernel.name, 1.0)
    if kernel.variant == "list":
        share += kernel.dims[0] * _LISTED_TENSOR_HOST_SHARE
    return share * _HOST_SHARES.get(kernel.issued_by, 1.0) * (device.rates.launch_us or 0) * MICROSECOND


def _matmul_rate(dtype: str, variant: str, device: DeviceSpec) -> float:
    """FLOP/s at the reference shape."""
    rates = device.rates.matmul_tflops if device.rates else None
    assert rates and rates.half
    precision, _, alignment = variant.partition("+")
    if dtype.startswith(("float8", "float4", "int8", "uint8")):
        tflops = rates.float8
    elif dtype in ("float32", "complex64"):
        tflops = rates.tf32 if precision == "tf32" else rates.float32
    elif dtype in ("float64", "complex128"):
        tflops = rates.float64
    else:
        tflops = rates.half_unaligned if precision == "unaligned" else rates.half
    share = _SPLIT_SECTORS if alignment else 1.0
    if alignment == "align4":
        share = min(share, _NARROW_LOADS * (rates.half_unaligned or rates.half) / rates.half)
    return (tflops or rates.half) * share * 1e12


def _product_seconds(kernel: Kernel, device: DeviceSpec) -> float:
    rate = _matmul_rate(kernel.dtype, kernel.variant, device)
    if len(kernel.dims) != 4 or not all(kernel.dims):
        return kernel.flops / rate
    seconds = max(kernel.flops, 2 * math.prod(kernel.dims) if kernel.kind == "convolution" else 0) / rate
    setup = min(max(rate / device.multiprocessors / _SETUP_FLOPS_PER_MULTIPROCESSOR, _LEAST_SETUP), 1)
    best, own = (_tiling_efficiency(dims, device.multiprocessors, setup) for dims in (_REFERENCE_PRODUCT, kernel.dims))
    # Larger products than the reference are no faster: the power limit sets their pace.
    return seconds * max(best / own, 1)


@cache
def _tiling_efficiency(dims: tuple[int, ...], multiprocessors: int, setup: float) -> float:
    """The useful share of the best tiling's work. Tiles run in waves, and a wave that is not full takes as long."""
    batch, m, n, k = dims

    def work(rows: int, columns: int, rate: float, split: int) -> float:
        blocks = batch * math.ceil(m / rows) * math.ceil(n / columns) * split
        depth = k / split + setup * (_TILE_SETUP + _SPLIT_SETUP * (split > 1))
        return math.ceil(blocks / multiprocessors) * multiprocessors * rows * columns * depth / rate

    efficiency = batch * m * n * k / min(work(*tile, split) for tile in _TILES for split in _SPLITS)
    # Below any tile's size there are kernels for matrix-vector products, which only stream their inputs.
    return max(efficiency, min(m, n) / _TILES[0][0]) if min(m, n) <= 16 else efficiency


def _attention_seconds(kernel: Kernel, device: DeviceSpec) -> float:
    rates = device.rates.attention_tflops if device.rates else None
    assert rates
    backend, _, dropout = kernel.variant.partition("+")
    passes = getattr(rates, _ATTENTION_LIKE.get(backend, backend), None) or rates.flash
    assert passes
    backward = "backward" in kernel.name
    rate = (passes.backward if backward else passes.forward) * 1e12
    if kernel.dtype == "float32":
        rate *= _matmul_rate("float32", "tf32", device) / _matmul_rate("bfloat16", "", device)
    if len(kernel.dims) != 4 or not all(kernel.dims):
        return kernel.flops / rate

    heads, queries, keys, head_size = kernel.dims
    seen = kernel.flops / (2 * (5 if backward else 2) * heads * queries * head_size)  # keys for each query
    # With few queries, the kernels split the keys among the multiprocessors too.
    blocks = heads * math.ceil(queries / _QUERY_BLOCK) if queries >= _QUERY_BLOCK else math.inf
    efficiency = _useful_share(seen, blocks / device.multiprocessors, masked=seen < 0.75 * keys)
    efficiency /= _useful_share(_REFERENCE_KEYS, _REFERENCE_BLOCKS / device.multiprocessors, masked=True)
    if queries >= _QUERY_BLOCK:  # A last block that is not full takes as long.
        efficiency *= math.prod(size / _QUERY_BLOCK / math.ceil(size / _QUERY_BLOCK) for size in (queries, keys))
    if dropout:
        efficiency *= head_size / (head_size + _DROPOUT_FEATURES)
    return kernel.flops / (rate * efficiency * (1 if head_size == 128 else _OTHER_HEAD_SIZES))


def _useful_share(keys: float, waves: float, masked: bool) -> float:
    if not masked:
        return keys / (keys + _QUERY_SETUP) * min(waves, 1)
    # Blocks then differ in length, and the last long one keeps the device for about one more wave.
    return keys / (keys + _QUERY_SETUP + _DIAGONAL_KEYS) / (1 + 1 / waves)
