"""The surface of tensors and storages: they say ``cuda`` or ``npu``, and are PrivateUse1 underneath."""

from functools import cache
from typing import Any

import torch
import torch.utils._device

from dryfit.device import streams, values
from dryfit.device.callsite import assume
from dryfit.device.content import BLANK, GUESSED, computing, is_real, value_of
from dryfit.device.indices import check_index
from dryfit.device.kernels import blank
from dryfit.device.state import native, sim
from dryfit.device.storage import adopt, block_of, block_of_storage, flat_layout, resize
from dryfit.patching import Patches

_TensorBase, _StorageBase = torch._C.TensorBase, torch._C.StorageBase
_Device = torch.device
_WRAPPERS_DEVICE = 7  # Its position among the arguments of _make_wrapper_subclass.
_true_device = _TensorBase.device.__get__
_default_type_is_on_device = False


@cache
def backend() -> torch.device:
    """Where device tensors really are. The Python backend has one device, whatever the rank's index."""
    return _Device(torch._C._get_privateuse1_backend_name(), 0)


@cache
def _device(kind: str, index: int) -> torch.device:
    return torch.device(kind, index)


def shown(device: torch.device) -> torch.device:
    return _device(sim.kind, sim.device_index) if device == backend() else device


def underneath(device: Any) -> Any:
    """The device that PyTorch is given for the one that the script named. Anything else passes through."""
    if sim.kind == "cpu" or type(device) not in (int, str, _Device):
        return device
    named = _Device(sim.kind, device) if type(device) is int else _Device(device)
    if named.type not in (sim.kind, backend().type):
        return device
    if named != backend():
        check_index(named.index)
    return backend()


class _DeviceType(type):
    """Stands in for ``torch.device``, which would turn a bare index into the backend's own name."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        device = _Device(*args, **kwargs)
        return _Device(sim.kind, device.index) if device.type == backend().type else device

    def __instancecheck__(cls, item: object) -> bool:
        return type(item) is _Device

    def __subclasscheck__(cls, other: type) -> bool:
        return other in (cls, _Device)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Device

    def __hash__(cls) -> int:
        return hash(_Device)


def is_dataless(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory does not hold its values: it is on the device, or a large one on the host."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or tensor.layout is not torch.strided:
        return tensor.device.type == sim.kind != "cpu"
    return not tensor.is_meta and not is_real(tensor, block_of(tensor))


def _is_plain(tensor: torch.Tensor) -> bool:
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args:
        args = (underneath(args[0]), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = underneath(kwargs["device"])
    return _TensorBase.to(self, *args, **kwargs)


def _to_device(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    return self.to(sim.kind if device is None else device, non_blocking=non_blocking, **kwargs)


def _legacy_device_dtype(tensor_type: Any) -> torch.dtype | None:
    """The dtype of ``torch.cuda.HalfTensor`` and its kin, given as a class or by name."""
    name = tensor_type if isinstance(tensor_type, str) else getattr(tensor_type, "legacy_name", "")
    return getattr(torch, name.rpartition(".")[2]).dtype if name.startswith(f"torch.{sim.kind}.") else None


def _set_default_tensor_type(original: Any, tensor_type: Any) -> None:
    global _default_type_is_on_device
    dtype = _legacy_device_dtype(tensor_type)
    # A host type undoes a device type, but leaves the script's own set_default_device alone.
    if dtype is not None or _default_type_is_on_device:
        torch.set_default_device(None if dtype is None else sim.kind)
    _default_type_is_on_device = dtype is not None
    return original(tensor_type) if dtype is None else torch.set_default_dtype(dtype)


def _type(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if dtype is None:
        return _TensorBase.type(self).replace(f".{backend().type}.", f".{sim.kind}.")
    if on_device := _legacy_device_dtype(dtype):
        return self.to(sim.kind, on_device)
    return _TensorBase.type(self, dtype, non_blocking, **kwargs)


def _from_data(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """``torch.tensor`` and its kin write the data into host memory from C++, which must therefore be real."""
    device = kwargs.get("device")
    is_method = original is _TensorBase.new_tensor
    if device is None:
        device = args[0].device if is_method else _default_device()
    if device is not None:
        kwargs["device"] = underneath(device)
    data = args[is_method] if len(args) > is_method else None
    if isinstance(data, torch.Tensor) or _holds_tensors(data) or native.depth or torch._C._len_torch_dispatch_stack():
        return original(*args, **kwargs)
    target, pinned = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
    requires_grad = kwargs.pop("requires_grad", False)
    with native:
        tensor = original(*args, **kwargs, device="cpu")
    adopt(tensor, "torch.tensor", pinned)
    tensor = tensor if target is None else _TensorBase.to(tensor, target)
    return tensor.requires_grad_() if requires_grad else tensor


def _default_device() -> torch.device | None:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple) and data and not isinstance(data[0], int | float):
        return any(isinstance(item, torch.Tensor) or _holds_tensors(item) for item in data)
    return False


def _tolist(self: torch.Tensor) -> Any:
    if not _is_plain(self) or not is_dataless(self):
        return _TensorBase.tolist(self)
    if not self.is_cpu:
        streams.synchronize_current()
    real = values.read(self)
    with computing():
        return _TensorBase.tolist(real)


def _numpy(self: torch.Tensor, *, force: bool = False) -> Any:
    if not _is_plain(self) or not is_dataless(self) or (self.requires_grad and not force and torch.is_grad_enabled()):
        return _TensorBase.numpy(self, force=force)
    if not self.is_cpu and not force:
        raise TypeError(
            f"can't convert {self.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    real = values.read(self)
    with computing():
        # A large unknown tensor stays one repeated element.
        return _TensorBase.numpy(real if real.nbytes > 64 << 20 and 0 in real.stride() else real.clone())


def _is_all_true(original: Any, mask: torch.Tensor) -> torch.Tensor:
    """``torch.distributions`` validates its arguments with this, and a guess must not fail that."""
    result = original(mask)
    if type(result) is torch.Tensor and is_dataless(result) and value_of(result).flags & GUESSED:
        assume("a check of unknown values was taken to pass")
        return result.fill_(True)
    return result


def _grouped(original: Any, *args: Any, **kwargs: Any) -> Any:
    return {(shown(device), dtype): group for (device, dtype), group in original(*args, **kwargs).items()}


def _new_tensor_object(cls: type, *args: Any, **kwargs: Any) -> torch.Tensor:
    """What our kernels return is already a Tensor to Python, and cannot become a subclass in place."""
    tensor = _TensorBase.__new__(torch.Tensor, *args, **kwargs)
    return tensor if cls is torch.Tensor else _TensorBase.as_subclass(tensor, cls)


def _wrapper_subclass(*args: Any, **kwargs: Any) -> torch.Tensor:
    if "device" in kwargs:
        kwargs["device"] = underneath(kwargs["device"])
    args = tuple(underneath(item) if index == _WRAPPERS_DEVICE else item for index, item in enumerate(args))
    return _TensorBase._make_wrapper_subclass(*args, **kwargs)


def _storage_nbytes(self: torch.UntypedStorage) -> int:
    block = block_of_storage(self)
    return block.nbytes if block is not None and block.watch is None else _StorageBase.nbytes(self)


def _storage_resize(self: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    block = block_of_storage(self)
    if block is not None and block.watch is None:
        if nbytes != block.nbytes:
            resize(block, nbytes, "storage.resize_")
        return self
    with computing():
        _StorageBase.resize_(self, nbytes)
        whole = _bytes_of(self)
    if whole.is_cpu:
        adopt(whole, "storage.resize_")
    return self


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_clone(self: torch.UntypedStorage) -> torch.UntypedStorage:
    block = block_of_storage(self)
    if block is None or block.real:
        with computing():
            copy = torch.UntypedStorage(self.nbytes(), device=self.device).copy_(self)
            whole = _bytes_of(copy)
        if whole.is_cpu:
            adopt(whole, "storage.clone")
        return copy
    whole = blank(flat_layout(block.nbytes), "storage.clone", block.on_host)
    twin = block_of(whole)
    if twin is not None:
        twin.content = block.content
        if twin.allocation and block.allocation:
            model = block.allocation.tag
            twin.allocation.tag = twin.allocation.tag._replace(shape=model.shape, dtype=model.dtype)
    return whole.untyped_storage()


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
    if sim.kind == "cpu" or underneath(kwargs.get("device")) != backend():
        return _StorageBase.__new__(cls, *args, **kwargs)
    storage = blank(flat_layout(args[0] if args else 0), "UntypedStorage", on_host=False).untyped_storage()
    block = block_of_storage(storage)
    if block is not None and block.content is BLANK:
        block.content = None
    return storage


def install_readers(patches: Patches) -> None:
    """What every target needs, since host tensors can be dataless too."""
    torch.utils._device._device_constructors()  # `with torch.device(...)` must remember the unwrapped factories.
    for name in ("tensor", "as_tensor", "asarray"):
        original = getattr(torch, name)
        patches.wrap(torch, name, _from_data)
        torch.utils._device._device_constructors().add(getattr(torch, name))
        if builtin := torch.jit._builtins._find_builtin(original):
            torch.jit._builtins._register_builtin(getattr(torch, name), builtin)
    patches.wrap(torch, "_is_all_true", _is_all_true)
    patches.wrap(torch.Tensor, "new_tensor", _from_data)
    patches.set(torch.Tensor, "__new__", staticmethod(_new_tensor_object))
    patches.set(torch.Tensor, "tolist", _tolist)
    patches.set(torch.Tensor, "numpy", _numpy)
    for name, method in {
        "nbytes": _storage_nbytes,
        "size": _storage_nbytes,
        "resize_": _storage_resize,
        "clone": _storage_clone,
    }.items():
        patches.set(torch.UntypedStorage, name, method)


def install_surface(patches: Patches) -> None:
    on_device = property(lambda self: self.device.type == sim.kind)
    for name, member in {
        "device": property(lambda self: shown(_true_device(self))),
        f"is_{sim.kind}": on_device,
        "get_device": lambda self: sim.device_index if self.device.type == sim.kind else -1,
        "to": _to,
        sim.kind: _to_device,
        "type": _type,
        "record_stream": streams.record_stream,
        "_make_wrapper_subclass": staticmethod(_wrapper_subclass),
    }.items():
        patches.set(torch.Tensor, name, member)
    patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    lazy = torch.nn.parameter.UninitializedTensorMixin
    patches.set(lazy, "_allowed_methods", [*lazy._allowed_methods, _to])
    if sim.kind == "cuda":
        patches.set(torch, "device", _DeviceType("device", (), {"__module__": "torch"}))
    patches.set(torch.UntypedStorage, "device", property(lambda self: shown(_StorageBase.device.__get__(self))))
    patches.set(torch.UntypedStorage, "__new__", staticmethod(_new_storage))
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _grouped)
