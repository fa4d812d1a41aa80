"""``torch.cuda``, ``torch.npu`` and ``torch.accelerator``, answering from the simulation."""

import contextlib
import sys
import types
import uuid
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

import torch

from dryfit.device import attention, rng, streams, workspaces
from dryfit.device.callsite import assume
from dryfit.device.indices import set_device
from dryfit.device.state import sim
from dryfit.device.storage import settle
from dryfit.errors import SimulationError
from dryfit.patching import Patches

_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")
_BUS_BITS = 5120
_CUDA_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "13.0", 91900, (2, 28, 9)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Any:
    return lambda *args, **kwargs: value


def _properties(device: Any = None) -> types.SimpleNamespace:
    spec = sim.spec
    return types.SimpleNamespace(
        name=spec.marketing_name,
        major=spec.capability[0],
        minor=spec.capability[1],
        total_memory=spec.memory_bytes,
        multi_processor_count=spec.multiprocessors,
        max_threads_per_multi_processor=spec.max_threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        warp_size=32,
        # Libraries read these two only to work out the bandwidth, which is the data sheet's.
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=round(spec.memory_gbps * 1e6 * 8 / _BUS_BITS / 2),
        # The rest are typical of recent GPUs, and only tune kernels.
        clock_rate=1_500_000,
        L2_cache_size=40 << 20,
        shared_memory_per_block_optin=99 << 10,
        shared_memory_per_multiprocessor=100 << 10,
        pci_bus_id=sim.device_index,
        pci_device_id=0,
        pci_domain_id=0,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=spec.marketing_name,
        uuid=uuid.UUID(int=sim.rank),
    )


def _settled(method: str) -> Any:
    def call(*device: Any) -> Any:
        settle()
        return getattr(sim.recorder, method)()

    return call


def _memory_info(device: Any = None) -> tuple[int, int]:
    settle()
    used = sim.recorder.reserved_bytes + sim.job.overhead(sim.communicators)[0]
    return max(0, sim.spec.memory_bytes - used), sim.spec.memory_bytes


def _set_memory_fraction(fraction: float, device: Any) -> None:
    sim.memory_fraction = fraction
    sim.recorder.set_memory_fraction(fraction)


def _host_statistics() -> dict[str, Any]:
    assume("host_memory_stats() is not simulated and was empty; the report has the host's figures")
    return {}


def _snapshot(*args: Any, **kwargs: Any) -> dict[str, Any]:
    settle()
    snapshot = sim.recorder.snapshot({}, {})
    return {"segments": snapshot["segments"], "device_traces": snapshot["device_traces"]}


def _unknown_reading(name: str) -> Any:
    def reading(device: Any = None) -> int:
        assume(f"{name}() is not simulated and gave 0")
        return 0

    return reading


def _legacy_type(name: str) -> type:
    host_type = getattr(torch, name)

    class LegacyType(type):
        def __instancecheck__(cls, item: object) -> bool:
            return isinstance(item, torch.Tensor) and item.type() == f"torch.{sim.kind}.{name}"

        def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
            return host_type(*args).to(sim.kind)

    return LegacyType(name, (), {"dtype": host_type.dtype, "is_cuda": True, "legacy_name": f"torch.{sim.kind}.{name}"})


def _device_functions() -> dict[str, Any]:
    """What replaces the Python functions of ``torch.cuda``."""
    generator = rng.default_generator
    return {
        **dict.fromkeys(("is_available", "is_initialized", "_is_compiled"), _always(True)),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), _always(False)),
        **dict.fromkeys(("_lazy_init", "init", "ipc_collect", "_sleep", "set_sync_debug_mode"), _nothing),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device", "current_device"), lambda *_: sim.device_index),
        **{
            name: _unknown_reading(name)
            for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
        },
        **{name: getattr(streams, name) for name in ("Stream", "Event", "StreamContext", "synchronize")},
        **{name: getattr(streams, name) for name in ("current_stream", "default_stream", "set_stream")},
        **{f"{name}Tensor": _legacy_type(f"{name}Tensor") for name in _LEGACY_TYPES},
        "stream": streams.StreamContext,
        "device_count": lambda: sim.device_count,
        "set_device": set_device,
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or sim.spec.capability >= (8, 0),
        "get_arch_list": lambda: ["sm_{}{}".format(*sim.spec.capability)],
        "can_device_access_peer": _always(True),
        "mem_get_info": _memory_info,
        "device_memory_used": lambda device=None: sim.spec.memory_bytes - _memory_info()[0],
        "default_generators": (generator,) * 64,
        "_lazy_call": lambda call, **kwargs: call(),
    }


def _native_functions() -> dict[str, Any]:
    """What replaces the C++ functions under ``torch.cuda.memory`` and ``torch.accelerator``."""
    accelerator = torch.device(sim.kind)
    return {
        **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), _settled("memory_stats")),
        **dict.fromkeys(("_cuda_emptyCache", "_accelerator_emptyCache"), _settled("empty_cache")),
        **dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), _settled("reset_peak_stats")),
        **dict.fromkeys(
            ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"),
            _settled("reset_accumulated_stats"),
        ),
        **dict.fromkeys(
            ("_cuda_getDevice", "_accelerator_getDeviceIndex", "_accelerator_exchangeDevice"),
            lambda *_: sim.device_index,
        ),
        **dict.fromkeys(("_cuda_setDevice", "_accelerator_setDeviceIndex"), set_device),
        **dict.fromkeys(("_cuda_synchronize", "_accelerator_synchronizeDevice"), streams.synchronize),
        **dict.fromkeys(("_get_accelerator", "_accelerator_getAccelerator"), _always(accelerator)),
        **dict.fromkeys(
            (
                "_accelerator_maybeExchangeDevice",
                "_accelerator_emptyHostCache",
                "_host_emptyCache",
                "_cuda_resetPeakHostMemoryStats",
                "_cuda_resetAccumulatedHostMemoryStats",
                "_cuda_attach_out_of_memory_observer",
                "_cuda_setMemoryMetadata",
            ),
            _nothing,
        ),
        "_accelerator_isAllocatorInitialized": _always(True),
        "_accelerator_getMemoryInfo": _memory_info,
        "_accelerator_getStream": streams.current_stream,
        "_accelerator_setStream": streams.set_stream,
        "_accelerator_setAllocatorSettings": lambda settings: sim.recorder.configure(settings),
        "_cuda_getDeviceCount": lambda: sim.device_count,
        "_cuda_setMemoryFraction": _set_memory_fraction,
        "_cuda_getMemoryFraction": lambda device: sim.memory_fraction,
        "_cuda_hostMemoryStats": _host_statistics,
        "_cuda_getCurrentRawStream": lambda device: sim.stream,
        "_cuda_getAllocatorBackend": _always("native"),
        "_cuda_memorySnapshot": _snapshot,
        "_cuda_clearCublasWorkspaces": workspaces.clear,
        "_cuda_isCurrentStreamCapturing": _always(False),
    }


def _install_cuda_libraries(patches: Patches) -> None:
    backends = torch.backends
    patches.set(torch.version, "cuda", torch.version.cuda or _CUDA_VERSION)
    for name, value in {
        "is_built": _always(True),
        "is_flash_attention_available": _always(True),
        "SDPAParams": attention.Call,
        "can_use_flash_attention": attention.can_use_flash,
        "can_use_efficient_attention": attention.can_use_efficient,
        "can_use_cudnn_attention": attention.can_use_cudnn,
    }.items():
        patches.replace(backends.cuda, name, value)
    # torch.backends.cudnn is a proxy; its functions see the globals of the module behind it.
    for name, value in {"is_available": True, "version": _CUDNN_VERSION, "is_acceptable": False}.items():
        patches.set(backends.cudnn.m, name, _always(value))
    patches.set(torch.cuda.nccl, "version", _always(_NCCL_VERSION))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.replace(torch.cuda.nvtx, name, _always(0))
    for name in ("start", "stop"):
        patches.replace(torch.cuda.profiler, name, _nothing)
    runtime = types.SimpleNamespace(cudaProfilerStart=_always(0), cudaProfilerStop=_always(0))
    patches.replace(torch.cuda, "cudart", _always(runtime))


def backend_module() -> types.ModuleType:
    """``torch.npu``, and what PyTorch asks of the backend under either name. It borrows from ``torch.cuda``."""
    module = types.ModuleType("torch.npu")

    def borrowed(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cuda, name)

    vars(module).update(
        __getattr__=borrowed,
        manual_seed_all=rng.default_generator.manual_seed,
        get_amp_supported_dtype=_always([torch.float16, torch.bfloat16]),
        set_compile_mode=_nothing,
        **_device_functions(),
    )
    return module


def install(patches: Patches) -> None:
    functions = _device_functions()
    if sim.kind == "npu":
        functions |= {"is_available": _always(False), "device_count": _always(0)}
        for name in ("_is_compiled", "_lazy_init"):
            del functions[name]
        _install_torch_npu(patches)
    else:
        _install_cuda_libraries(patches)
    for name, value in functions.items():
        if callable(value):
            patches.replace(torch.cuda, name, value)
        else:
            patches.set(torch.cuda, name, value)
    patches.set(torch.cuda.random, "_lazy_init", _nothing)
    patches.set(torch.cuda.memory, "_lazy_init", _nothing)
    # Recording is always on, and the run's own snapshot holds the history.
    patches.replace(torch.cuda.memory, "_record_memory_history", _nothing)
    for name, value in _native_functions().items():
        patches.set(torch._C, name, value)
    for name, value in {"Stream": streams.Stream, "Event": streams.Event, "Generator": rng.Generator}.items():
        patches.set(torch, name, value)


def _npu_operator(name: str) -> Callable[..., NoReturn]:
    """Libraries import these as soon as they see an NPU, and seldom call them."""
    if not name.startswith("npu_"):
        raise AttributeError(f"the simulated torch_npu has no {name}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SimulationError(
            f"torch_npu.{name} is an Ascend kernel whose memory is unknown. Use PyTorch's own operator, such as sdpa "
            "attention, or replace it for the dry run with dryfit.register_environment_patch."
        )

    return refuse


def _install_torch_npu(patches: Patches) -> None:
    """Scripts for Ascend import ``torch_npu`` for its side effects."""
    package = types.ModuleType("torch_npu")
    vars(package).update(__spec__=ModuleSpec("torch_npu", None), __version__=torch.__version__, npu=torch.npu)
    vars(package)["__getattr__"] = _npu_operator
    sys.modules["torch_npu"], sys.modules["torch_npu.npu"] = package, torch.npu
    patches.set(torch.npu, "device", lambda device: contextlib.nullcontext())
