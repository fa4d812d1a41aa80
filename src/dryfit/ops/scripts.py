"""Stand-alone scripts that run a call on two gloo ranks: an audit's reproductions and a scaffold's test."""

import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from string import Template

import torch

from dryfit.ops.calls import DTYPES, Call, TensorSpec
from dryfit.ops.hyper_parallel.checkout import Checkout, Entry
from dryfit.ops.hyper_parallel.runner import LOOPBACK
from dryfit.ops.hyper_parallel.target import Target
from dryfit.ops.placements import is_partial, reduction, shard_dim
from dryfit.ops.pytorch.names import is_property
from dryfit.ops.pytorch.operation import Operation
from dryfit.ops.results import Placements
from dryfit.ops.truth.data import ASCENDING
from dryfit.ops.truth.search import Truth


class Code(str):
    """Shows as it is written."""

    def __repr__(self) -> str:
        return str(self)


def fill(template: str, **values: object) -> str:
    return Template((files("dryfit.ops") / "templates" / f"{template}.txt").read_text("utf-8")).substitute(values)


def dtensor_script(title: str, truth: Truth, inputs: Placements, data: str | None) -> str:
    call = _expression(truth.operation.call.with_tensors(_variables(truth.operation)))
    return fill("dtensor_script", call=call, placements=_placements(inputs), **_common(title, truth, data))


def hyper_parallel_script(
    title: str,
    checkout: Checkout,
    target: Target,
    truth: Truth,
    cases: Sequence[Placements],
    data: str | None,
    added: tuple[Entry, str] | None = None,
) -> str:
    """``added`` is an entry that the checkout may lack, with an expression for the folder of its class."""
    operation = truth.operation
    call, setup = _expression(operation.call.with_tensors(_variables(operation))), ""
    folders = [repr(str(checkout.package.parent))]
    if added:
        entry, folder = added
        folders.append(folder)
        setup += f"from {entry.module} import {entry.class_name}\n\n{entry.class_name}({entry.key!r})\n"
        setup += f"_OP_DISPATCHER.layout_infer_ops[{entry.key!r}] = {entry.config}\n"
    if target.primitive is not None:
        names = [Code(name) for name, _ in target.primitive]
        setup += f'\n\ndef {target.key}({", ".join(names)}):\n    """torch stands in for the kernel."""\n'
        setup += f"    return {_expression(target.forwarded(operation, names))}\n"
        args = target.primitive_call(operation).with_tensors(_variables(operation)).args
        call = f"_OP_DISPATCHER.dispatch({target.key}, {args}, {{}}) if isinstance(x0, DTensor) else {call}"
    common = _common(title, truth, data)
    tolerance = common["tolerance"]
    compare = f"assert_close(found, expected, rtol={tolerance}, atol={tolerance}, equal_nan=True, check_dtype=False)"
    return fill(
        "hyper_parallel_script",
        folders=f"[{', '.join(folders)}]",
        setup=setup,
        call=call,
        compare=compare if truth.comparable else "assert [t.shape for t in found] == [t.shape for t in expected]",
        test=identifier(target.key),
        cases="\n".join(f"        {_placements(inputs)}," for inputs in cases),
        **{name: checkout.core_module(name) for name in ("device_mesh", "dtensor", "placement_types")},
        **common,
    )


def miscased_key_script(title: str, entry: Entry, call: Call) -> str:
    tensors = [Code(f"Watched(np.ones({spec.shape}, np.{DTYPES[spec.dtype][0]}))") for spec in call.tensors]
    return fill(
        "key_script",
        title=_wrapped(title),
        file=repr(entry.source.file),
        key=entry.key,
        call=call.with_tensors(tensors),
    )


def identifier(name: str) -> str:
    """``SumExt`` gives ``sum_ext``, and ``add_`` gives ``add_inplace``."""
    name = name.strip("_") + "_operator" if name.endswith("__") else re.sub(r"_$", "_inplace", name)
    return re.sub(r"\W+|(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower().strip("_")


def _wrapped(title: str) -> str:
    return "\n".join(textwrap.wrap(title.replace("\\", "\\\\").replace('"', "'"), 110)) + "\n"


def _common(title: str, truth: Truth, data: str | None) -> dict[str, str]:
    operation, draw = truth.operation, truth.checker.draws.first
    imports = ["", "import torch", "import torch.distributed as dist"]
    imports += ["import torch.nn.functional as F"] if operation.call.name.startswith("F.") else []
    imports += ["from torch import inf, nan"] if re.search(r"\b(inf|nan)\b", operation.call.argument_text()) else []
    rows = zip(operation.tensors, operation.tensor_names, draw.tensors, strict=True)
    return {
        "title": _wrapped(title),
        "imports": "\n".join(imports),
        "names": ", ".join(_variables(operation)),
        "piece": fill("piece"),
        "wholes": "\n".join(f"        {_data(spec, name, tensor, data)},  # {name}" for spec, name, tensor in rows),
        "tolerance": f"{max([1e-7, *(expected.tolerance for expected in draw.expected)]):g}",
        "loopback": LOOPBACK,
    }


def _variables(operation: Operation) -> list[Code]:
    return [Code(f"x{index}") for index in range(len(operation.tensors))]


def _expression(call: Call) -> str:
    if not call.name.startswith("Tensor."):
        return "torch.ops." * call.name.startswith("aten.") + str(call)
    member = f"{call.args[0]!r}.{call.name.removeprefix('Tensor.')}"
    return member if is_property(call.name) else str(Call(member, call.args[1:], call.kwargs))


def _placements(inputs: Placements) -> str:
    def one(placement: str) -> str:
        if is_partial(placement):
            return f'Partial("{reduction(placement)}")'
        return "Replicate()" if shard_dim(placement) is None else f"Shard({shard_dim(placement)})"

    return f"[{', '.join(map(one, inputs))}]"


def _data(spec: TensorSpec, name: str, tensor: torch.Tensor, source: str | None) -> str:
    """An expression for data of the kind that was used, or the very values where no expression makes them."""
    if spec.values is not None or name in ASCENDING or (spec.is_float and source is None):
        return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})".replace("nan", "torch.nan").replace(
            "inf", "torch.inf"
        )
    if spec.dtype == "bool":
        return f"torch.rand({spec.shape}) < 0.5"
    if tensor.is_complex():
        return f"torch.randn({spec.shape}, dtype={tensor.dtype})"
    if source and spec.is_float:
        return f"{source.format(shape=spec.shape)}.to({tensor.dtype})"
    return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {spec.shape}, dtype={tensor.dtype})"
