"""The source text of a scaffolded class."""

import re
from dataclasses import dataclass
from typing import Any

from dryfit.ops.hyper_parallel.checkout import Checkout, Entry
from dryfit.ops.hyper_parallel.rule_table import RuleTable
from dryfit.ops.pytorch.operation import Operation
from dryfit.ops.scripts import Code, fill
from dryfit.ops.signatures import NO_LITERAL, default_value, is_dim, takes_list
from dryfit.ops.truth.data import first_draw

_READ_SHAPES = {
    "WithShape": "*values, shapes = extra_args\nshapes = [shape for shape in shapes if shape is not None]",
    "": "values, shapes = extra_args, [[None] * len(layout.tensor_map) for layout in layouts]",
}


def subclass_code(entry: Entry, base: Entry) -> str:
    return (
        f'"""Layout rules for {entry.key}."""\n\nfrom {base.module} import {base.class_name}\n\n\n'
        f"class {entry.class_name}({base.class_name}):\n"
        f'    """{base.class_name} already has every rule, so the YAML entry could also name it directly."""\n'
    )


@dataclass(frozen=True)
class TableClass:
    """``parameters`` are those that the dispatcher is given, in order."""

    checkout: Checkout
    entry: Entry
    operation: Operation
    parameters: list[str]
    table: RuleTable

    @property
    def rewrite_kinds(self) -> list[str]:
        lines = [line for _, rules in self.table.cases.values() for line in rules.values()]
        return sorted({word.partition(":")[0] for line in lines for word in line.split(" ")[1:]})

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(self.operation.named_path(path)[0]) for path in self.operation.tensor_paths))

    def code(self) -> str:
        second, kinds = self.checkout.generation == 2, self.rewrite_kinds
        helpers = [fill("helper_local")] if second else []
        helpers += [fill("helper_tensor_names")] if second or kinds or self._can_be_misread() else []
        constants = "" if second else f"ATTRIBUTES = {self._attribute_types()}\n"
        if kinds:
            helpers += [fill(f"rewrite_{kind}") for kind in kinds]
            helpers += [f"REWRITES = { {kind: Code(f'_{kind}') for kind in kinds} }\n", fill("helper_rewrites")]
            constants += f"DEFAULTS = { {n: v for n, v in self._defaults().items() if type(v) in (int, float)} }\n"
        text = fill(
            "rule_class",
            key=self.entry.key,
            class_name=self.entry.class_name,
            imports="\nimport torch\n" * ("remap" in kinds),
            layout_module=self.checkout.core_module("layout"),
            parameters=tuple(self.parameters),
            tensors=self.tensors,
            deciding={name: self._defaults().get(name) for name in self.table.deciding},
            named_sizes=tuple(sorted(self.table.named_sizes or ())),
            constants=constants,
            rules="\n".join(_case_text(key, *case) for key, case in self.table.cases.items()),
            by_name=self._by_name(),
            helpers="".join(f"\n\n{helper}" for helper in helpers),
            methods=(self._second_generation() if second else self._first_generation()).rstrip() + "\n",
        )
        return re.sub(r"'([^'\"\n ]*|[^'\"\n]*:[^'\"\n ]*)'(?=[,:)}\]])", r'"\1"', text)

    def _defaults(self) -> dict[str, Any]:
        values = {each.name: default_value(each) for each in self.operation.parameters}
        finite = {name: value for name, value in values.items() if value is not NO_LITERAL}
        return {name: value for name, value in finite.items() if name in self.parameters}

    def _by_name(self) -> str:
        kinds = [each.kind for each in self.operation.parameters]
        if "variadic" not in kinds:
            return "    return {**dict(zip(PARAMETERS, args)), **kwargs}"
        fixed = kinds.index("variadic")
        return f"    return {{**dict(zip(PARAMETERS, (*args[:{fixed}], args[{fixed}:]))), **kwargs}}"

    def _attribute_types(self) -> dict[str, tuple[str, ...]]:
        """Those that have a value in the sample come first, as the dispatcher leaves out None."""
        declared = {each.name: each.type for each in self.operation.parameters}
        names = [name for name in self.parameters if name not in self.tensors]
        found = {}
        for name in sorted(names, key=lambda name: self.operation.arguments.get(name) is None):
            value, text = self.operation.arguments.get(name), declared.get(name, "").lower()
            types = {type(value).__name__, *re.findall(r"bool|int|float|str|dtype", text)} - {"NoneType", "Constant"}
            types |= {"int", "float"} if "float" in types or re.search(r"number|scalar\b", text) else set()
            types |= {"int"} if is_dim(name) else set()
            types |= {"list", "tuple", "Size"} if takes_list(text) or isinstance(value, list | tuple) else set()
            if types:
                found[name] = tuple(sorted(types))
        return found

    def _can_be_misread(self) -> bool:
        """Whether keywords could put values or layouts in an order that types do not reveal."""
        types = self._attribute_types()
        clash = any(
            set(types.get(name, ())) & set(types[other])
            for name in self.table.deciding
            for other in types
            if other != name
        )
        tensors = [each for each in self.operation.parameters if not each.attribute and each.name != "out"]
        return clash or len(tensors) > 1 or len(self.operation.tensors) > 1 or self.entry.suffix == "WithTupleExpand"

    def _first_generation(self) -> str:
        expand_impl, kinds = "", self.rewrite_kinds
        if kinds or self._can_be_misread():
            expand_impl = fill(
                "first_generation_expand",
                purpose="Rewrite the local call where a rule asks for it." if kinds else "Only check the arguments.",
                prepare="        rewrites = _rewrites(layouts[0], self._rules(layouts, case))\n" * bool(kinds),
                run="_run_rewritten(func, args, kwargs, rewrites)" if kinds else "func(*args, **kwargs)",
            )
        shapes = _READ_SHAPES.get(self.entry.suffix, _READ_SHAPES[""])
        returns_sequence = isinstance(self._whole_result(), list | tuple)
        return fill(
            "first_generation",
            returned="outputs" if returns_sequence else "outputs[0]",
            shapes="\n".join(f"        {line}" for line in shapes.splitlines()),
            expand_impl=expand_impl,
        )

    def _whole_result(self) -> Any:
        args, kwargs = self.operation.fill(first_draw(self.operation).tensors)
        return self.operation.function(*args, **kwargs)

    def _second_generation(self) -> str:
        return fill("second_generation", expand_impl=fill("second_generation_expand") if self.rewrite_kinds else "")


def _case_text(key: str, ndims: tuple[int, ...], rules: dict[str, str]) -> str:
    pairs = [f'"{inputs}": "{line}"' for inputs, line in rules.items()]
    one_line = f'    "{key}": ({ndims}, {{{", ".join(pairs)}}}),'
    if len(one_line) <= 120:
        return one_line
    return "\n".join([f'    "{key}": ({ndims}, {{', *(f"        {pair}," for pair in pairs), "    }),"])
