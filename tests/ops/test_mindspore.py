import sys
from pathlib import Path

import pytest

from dryfit.errors import InputError
from dryfit.ops.calls import parse_call
from dryfit.ops.mindspore.probe import first_primitives
from dryfit.ops.mindspore.reader import reader_of
from dryfit.ops.mindspore.tree import open_tree
from dryfit.ops.signatures import matching_overload

PRIMITIVES = {
    "mint.matmul": {"MatMulExt"},
    "mint.sum": {"SumExt"},
    "mint.gather": {"GatherD"},
    "mint.pow": {"Pow", "PowTensorScalar"},
    "mint.flip": {"ReverseV2"},
    "mint.neg": {"Neg"},
    "mint.max": {"Max", "MaxDim"},
    "mint.where": {"Select"},
    "mint.nn.functional.linear": {"Dense"},
    "mint.nn.functional.silu": {"SiLU"},
}
needs_mindspore = pytest.mark.skipif(open_tree(None) is None, reason="MindSpore is not installed")


@pytest.fixture(params=["mindspore_wheel", "mindspore_sources"])
def reader(request):
    return reader_of(open_tree(request.getfixturevalue(request.param)))


def test_every_name_leads_to_its_primitives(reader):
    found = {name: {kernel.name for kernel in reader.read(name).kernels} for name in reader.function_names()}
    assert found == PRIMITIVES
    assert reader.read("mint.promised_but_absent") is None
    assert reader.read("mint.flip").kernels[0].attributes == ("axis",)


def test_each_step_of_a_chain_is_on_its_line(reader):
    chain = reader.read("mint.gather").kernels[0].chain
    assert [step.name for step in chain][:3] == ["gather", "gather_ext", "gather_d_op"]
    for step in chain[:3]:
        assert step.name in Path(step.source.file).read_text().splitlines()[step.source.line - 1]


def test_the_interface_has_defaults_descriptions_and_constraints(reader):
    function = reader.read("mint.sum")
    _, dim, _, dtype = function.overloads[0].parameters
    assert (dim.default, dim.type, dim.attribute, dim.description) == ("None", "int", True, "The dim to add along.")
    assert dtype.kind == "keyword"
    assert function.constraints == ("TypeError: If input is not a Tensor.",)


def test_a_call_takes_its_compiled_overload(reader):
    overloads = reader.read("mint.max").overloads
    assert matching_overload(overloads, parse_call("mint.max(f32[2,3], 1)")).primitive == "MaxDim"
    assert matching_overload(overloads, parse_call("mint.max(f32[2,3])")).primitive == "Max"


def test_a_source_tree_adds_yaml_and_its_own_parallel_rule(mindspore_sources):
    [kernel] = reader_of(open_tree(mindspore_sources)).read("mint.matmul").kernels
    assert kernel.definition.startswith("matmul_ext:")
    assert str(kernel.definition_source).endswith("op_def/yaml/matmul_ext_op.yaml:2")
    assert str(kernel.parallel_info).endswith("ops_info/matmul_info.h:2")


def test_a_folder_that_is_no_tree_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a MindSpore source tree"):
        open_tree(tmp_path)


@needs_mindspore
def test_the_real_wheel_is_read_without_importing_it():
    real = reader_of(open_tree(None))
    names = real.function_names()
    assert len(names) > 270
    assert [name for name in names if not (real.read(name).kernels and real.read(name).overloads)] == ["mint.item"]
    assert "mindspore" not in sys.modules


@needs_mindspore
def test_reading_agrees_with_mindspore_at_run_time():
    x = "f32[2,3]"
    texts = [f"{name}({x}, {other})" for name in ("add", "sub", "mul", "div", "eq", "lt") for other in (x, 2)]
    texts += [f"{name}({x}, {other})" for name in ("fmod", "remainder", "floor_divide", "xlogy") for other in (x, 2)]
    texts += [f"max({x})", f"max({x}, 1)", f"min({x}, {x})", f"where(bool[2,3], {x}, {x})", "where(bool[2,3])"]
    texts += [f"clamp({x}, 1, 2)", f"gather({x}, 1, idx(2)[2,3])", f"nn.functional.linear({x}, {x})", f"cat([{x}])"]
    calls = [parse_call(f"mint.{text}") for text in texts]
    functions = [reader_of(open_tree(None)).read(call.name) for call in calls]
    read = [
        matching_overload(function.overloads, call).primitive or function.kernels[0].name
        for call, function in zip(calls, functions, strict=True)
    ]
    assert read == first_primitives(*map(str, calls))
