"""How long a kernel without products takes: by its bytes, or by its elements where those are slower.

docs/step-time.md gives the source of each constant.
"""

import math
import re

from dryfit.trace.schedule import Kernel

# Shares of the bandwidth that a plain elementwise kernel reaches.
_LIST_BANDWIDTH, _STRIDED_BANDWIDTH = 0.85, 0.82
# Norms and Inductor's reductions finish each row before they can write it. So do ATen's softmax and layer norm.
_REDUCTION_BANDWIDTH, _ROW_BANDWIDTH = 0.73, 0.85
_REDUCTIONS = re.compile(r"triton_(red|per)_|aten\.(native_layer|_fused_rms)_norm")
# Those shares hold where the memory moves this much while a strided kernel does one element, as on A100 and H100.
# Against slower memory, the same pauses weigh less.
_MEASURED_BALANCE = 8.5

# The time of an element, against that of a strided kernel's.
_ELEMENT_COSTS = {
    "aten.cat.default": 1.6,
    "aten.native_group_norm.default": 2.75,
    "aten.native_group_norm_backward.default": 2.75,
}
_TRANSPOSED_COST = 2.7  # of one that is read across the rows of its tensor
# On 16-bit numbers these are bound by arithmetic. What each moves while a strided kernel does one element.
_BYTES_PER_ELEMENT_TIME = {"aten.native_dropout.default": 5.6, "aten.gelu.default": 6.3}
_LAYER_NORM_COST, _LAYER_NORM_STRIDE = 0.77, 512  # its block takes this many elements of a row at a time
# A softmax gives a warp to each short row. Longer ones get a block, whose loads are narrow unless they are aligned.
_WARP_ROW, _ALIGNED_ROW = 2048, 8
_SOFTMAX_COST, _UNALIGNED_SOFTMAX_COST = 1.1, 2.0


def streaming_seconds(kernel: Kernel, memory_gbps: float, strided_gelements: float) -> float:
    pauses = (1 / _share_of_bandwidth(kernel) - 1) * min(memory_gbps / strided_gelements / _MEASURED_BALANCE, 1)
    return max(kernel.nbytes / memory_gbps * (1 + pauses), _strided_elements(kernel) / strided_gelements) / 1e9


def _share_of_bandwidth(kernel: Kernel) -> float:
    if kernel.variant == "list":
        return _LIST_BANDWIDTH
    if kernel.variant == "strided":
        return _STRIDED_BANDWIDTH
    if kernel.variant == "rows":
        return _ROW_BANDWIDTH if kernel.dims[2] == 1 else 1  # Rows that are read again are long, with few pauses.
    return _REDUCTION_BANDWIDTH if _REDUCTIONS.match(kernel.name) else 1


def _strided_elements(kernel: Kernel) -> float:
    """How many a strided kernel would do in the time that this one's instructions take."""
    if kernel.variant == "strided":
        return max(kernel.dims[0] * _ELEMENT_COSTS.get(kernel.name, 1), sum(kernel.dims[1:]) * _TRANSPOSED_COST)
    if kernel.variant == "rows":
        rows, width, reads = kernel.dims
        if "layer_norm" in kernel.name:
            return rows * math.ceil(width / _LAYER_NORM_STRIDE) * _LAYER_NORM_STRIDE * _LAYER_NORM_COST
        is_narrow = reads == 1 and width % _ALIGNED_ROW
        return rows * width * (_UNALIGNED_SOFTMAX_COST if is_narrow else _SOFTMAX_COST) * (width > _WARP_ROW)
    if kernel.name in _BYTES_PER_ELEMENT_TIME and kernel.dtype in ("bfloat16", "float16"):
        return kernel.nbytes / _BYTES_PER_ELEMENT_TIME[kernel.name]
    return 0
