"""Pickles the caller's functions, nested ones and lambdas too, for a rank that runs the same interpreter."""

import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import types
from typing import Any

import cloudpickle

from dryfit.errors import InputError


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.CodeType):
            return marshal.loads, (marshal.dumps(item),)  # This keeps the file name, for stacks and tracebacks.
        # PyTorch has modules of its own types, and classes that claim a module which lacks them.
        if isinstance(item, types.ModuleType) and type(item) is not types.ModuleType:
            return importlib.import_module, (item.__name__,)
        if isinstance(item, type) and item.__module__.startswith("torch"):
            names = (name for name, value in vars(sys.modules[item.__module__]).items() if value is item)
            if name := next(names, None):
                return pkgutil.resolve_name, (f"{item.__module__}:{name}",)
        return super().reducer_override(item)


def ship(callables: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(callables)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The function cannot be sent to the simulation's process: {error}. Create such objects inside it."
        ) from None
    return file.getvalue()
