"""Asks the installed MindSpore which Primitive a call reaches first. No kernel runs.

The question is put in a new interpreter, because MindSpore is slow to import and can abort at exit.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from dryfit.ops.calls import DTYPES, Call, Constant, TensorSpec, parse_call

_SECONDS = 180


@cache
def first_primitives(*calls: str) -> list[str | None]:
    """The name that HyperParallel would dispatch on for each call, or None where MindSpore gave none."""
    with tempfile.TemporaryDirectory(prefix="dryfit-") as folder:
        answer = Path(folder) / "answer.json"
        command = [sys.executable, "-B", "-m", __name__, str(answer), *calls]
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, cwd=folder, capture_output=True, timeout=_SECONDS, check=False)
        return json.loads(answer.read_text()) if answer.exists() else [None] * len(calls)


class _Reached(Exception):
    pass


def _ask(call: Call) -> str | None:
    import mindspore
    import numpy as np

    reached = []

    class Watched(mindspore.Tensor):
        def __fallback__(self, function: Any, args: Any = (), kwargs: Any = None) -> None:
            reached.append(function.name)
            raise _Reached

    def real(leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return Watched(np.ones(leaf.shape, DTYPES[leaf.dtype.replace("bf16", "f32")][0]))
        return getattr(mindspore, leaf.name) if isinstance(leaf, Constant) else leaf

    module, _, name = call.name.rpartition(".")
    with suppress(Exception):
        filled = call.map(real)
        getattr(import_module(f"mindspore.{module}"), name)(*filled.args, **filled.kwargs)
    return reached[0] if reached else None


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([_ask(parse_call(text)) for text in sys.argv[2:]]))
    os._exit(0)
