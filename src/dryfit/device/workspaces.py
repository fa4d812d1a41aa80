"""The workspaces that cuBLAS keeps for each thread and stream that has multiplied matrices."""

import os
import re

from dryfit.device.callsite import Site
from dryfit.device.state import sim
from dryfit.device.storage import book, settle
from dryfit.trace import Allocation, Tag

_KIB = 1024
_held: dict[tuple[str, bool, int], Allocation] = {}


def require(library: str, site: Site) -> None:
    # On CUDA the backward pass runs in a thread of its own, with its own handle.
    if (library, sim.in_backward, sim.stream) in _held:
        return
    if library == "cublaslt":
        require("cublas", site)
    nbytes = _cublas_bytes() if library == "cublas" else int(os.environ.get("CUBLASLT_WORKSPACE_SIZE", 1024)) * _KIB
    tag = Tag(f"{library} workspace", (nbytes,), "uint8", sim.module, sim.phase, site.frames)
    _held[library, sim.in_backward, sim.stream] = book(nbytes, tag, "workspace")


def clear() -> None:
    settle()
    while _held:
        sim.recorder.free(_held.popitem()[1])


def _cublas_bytes() -> int:
    default = ":4096:8" if sim.spec.capability[0] >= 9 else ":4096:2:16:8"
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return sum(int(size) * _KIB * int(count) for size, count in pairs or re.findall(r":(\d+):(\d+)", default))
