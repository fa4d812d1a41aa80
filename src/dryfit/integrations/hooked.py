"""What the public hooks of `dryfit.hooks` do inside a simulated rank."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dryfit.device.compat.tensors import plain_tensors
from dryfit.device.core.callsite import assume, current_site
from dryfit.device.core.state import sim
from dryfit.device.kernels.launch import launch
from dryfit.device.kernels.traffic import touched_bytes
from dryfit.device.labels import phases, roles
from dryfit.errors import SimulationError
from dryfit.patching import Patches
from dryfit.trace import Kernel


def missing_kernel(module: str, name: str) -> SimulationError:
    return SimulationError(
        f"The compiled function {module}.{name}, called at {current_site().where}, cannot be simulated: it works on "
        "data that simulated tensors lack. Add this before the call, with the real shapes of its results:\n\n"
        "    from dryfit import register_stand_in\n\n"
        f'    @register_stand_in("{module}:{name}")\n'
        f"    def {name}(original, first, *others):\n"
        "        return torch.empty_like(first)"
    )


class _Modules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes modules of classes. A function that the class lacks can be imported, and fails when it is called."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self.classes)
        return ModuleSpec(name, self, is_package=is_package) if name in self.classes else None

    def exec_module(self, module: ModuleType) -> None:
        members = self.classes[module.__name__]

        def absent(name: str) -> Callable[..., None]:
            def refuse(*args: Any, **kwargs: Any) -> None:
                raise missing_kernel(module.__name__, name)

            # Libraries search every loaded module for private markers.
            if name.startswith("_"):
                raise AttributeError(name)
            return refuse

        names = [name for name in dir(members) if not name.startswith("__") or name == "__version__"]
        vars(module).update({name: getattr(members, name) for name in names}, __getattr__=absent)


class Simulator:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._modules = patches, _Modules()
        # Behind the finder that patches modules as they are imported, so that it sees these too.
        patches.add_finder(self._modules, sys.meta_path.index(importlib.machinery.BuiltinImporter))

    def stand_in(self, target: str, stand_in: Any, optional: bool) -> None:
        module, _, name = target.partition(":")
        if not name:
            self._modules.classes[module] = stand_in
            sys.modules.pop(module, None)
        else:
            self._patches.when_imported(module, functools.partial(self._wrap, name, stand_in, optional))
            if module in sys.modules:
                self._patches.spread()

    def has_module(self, name: str) -> bool:
        return name in self._modules.classes

    def _wrap(self, name: str, stand_in: Callable[..., Any], optional: bool, module: ModuleType) -> None:
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            if optional:
                return
        self._patches.wrap_dotted(module, name, stand_in)

    def record_kernel(
        self, name: str, reads: Iterable[Any], writes: Iterable[Any], matmul: tuple[int, int, int] | None
    ) -> None:
        read, written = (
            [*plain_tensors([items if hasattr(items, "dtype") else [*items]])] for items in (reads, writes)
        )
        tensors = read + written
        on_host = bool(tensors) and all(tensor.is_cpu for tensor in tensors)
        kernel = Kernel(name, "host" if on_host and not sim.target.is_host else "memory", nbytes=touched_bytes(tensors))
        if matmul is not None:
            rows, columns, inner = matmul
            dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
            kernel = kernel._replace(kind="matmul", flops=2 * rows * columns * inner, dtype=dtype, dims=(1, *matmul))
        launch(name, read, written, work=[kernel], on_host=on_host)

    def assume(self, what: str, uncertain_bytes: int) -> None:
        assume(what)
        if uncertain_bytes:
            sim.recorder.doubt(what, uncertain_bytes)

    def label_memory(self, role: str, tensors: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
        # What gathers or reduces by itself keeps Python state from call to call, which replay must not skip.
        sim.training.engine_steps |= role in ("gathered_parameter", "communication")
        roles.declare(tensors, role)
        return roles.allocating(role)

    @contextlib.contextmanager
    def optimizer_step(self, engine: object) -> Iterator[None]:
        sim.training.engine_steps = True
        phases.before_step(engine, (), {})
        yield
        phases.after_step(engine, (), {})
